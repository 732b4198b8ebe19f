"""A long run of writes to slices of one tensor, as in `out[i] = f(x[i])`, costs only what it writes.

Tracing makes each write a copy of the whole tensor. Three things undo that:

- A kernel reads a slice from where it came: the source of a write, or the tensor that the run began with.
- A write goes in place, if nothing needs the version before it.
- Writes with no reader between them become pieces of one buffer, which can share a launch.

The gradient of `x[i]` for many i is such a run too. It arrives as a sum of slices that are padded with zeros.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fxfuse.ir.buffers import MOST_PIECES, Buffer, Value, View, packed
from fxfuse.ir.dtypes import opmath
from fxfuse.ir.expr import Expr
from fxfuse.ir.index import ZERO, bounds, shifted, strides_of
from fxfuse.ir.layouts import Refine, coordinates
from fxfuse.ir.sizes import Size, at_most, hint
from fxfuse.ir.steps import Step
from fxfuse.lower.inplace import Uses
from fxfuse.lower.pieces import SLICE_WRITES, SliceWrite, write_slice
from fxfuse.lower.table import Builder, axes, put

aten = torch.ops.aten
_PADDING = aten.select_backward.default, aten.slice_backward.default


@dataclass(frozen=True)
class _Span:
    """From `start` to before `end`, along a dimension."""

    dim: int
    start: int
    end: int

    def misses(self, other: _Span) -> bool:
        return self.dim == other.dim and (self.end <= other.start or other.end <= self.start)

    def of(self, buffer: Buffer) -> View:
        return buffer.view().narrow(self.dim, self.start, self.end - self.start)


@dataclass(frozen=True)
class _Link:
    """One write of a run."""

    base: Buffer
    span: _Span
    source: View
    lowered: Builder  # with the kernels that copy all the rest, too

    def copying(self, view: View, source: View) -> list[Step]:
        b = replace(self.lowered, kernels=[])
        b.copy(view, source)
        return b.kernels


class SliceRuns:
    def __init__(self, graph: fx.Graph, uses: Uses) -> None:
        self.uses, self.nodes = uses, _in_long_runs(graph)
        self.links: dict[Buffer, _Link] = {}  # by their results
        # The links' results, for as long as they can be read elsewhere, and what each one's run began with.
        self.beginnings: dict[Buffer, Buffer] = {}
        self.padded: dict[Buffer, tuple[_Span, View]] = {}
        self.negative_zeros: dict[Buffer, _Span | None] = {}  # where a sum could hold any
        # An argument that is read late couldn't be updated in place.
        self.updated = {
            node.args[0] for node in graph.find_nodes(op="call_function", target=aten.copy_.default)
        }

    def after_a_write(self) -> None:
        """Any memory may have changed, so nothing is still sure to be where it came from."""
        self.beginnings.clear()
        self.padded.clear()
        self.negative_zeros.clear()

    def lower(self, node: fx.Node, b: Builder, args: Sequence[Any]) -> bool:
        """Lowers a node that belongs to a run, and says whether it did."""
        if node not in self.nodes:
            return False
        write = (
            self.as_write(b, *args) if node.target is aten.add.Tensor else SLICE_WRITES[node.target](*args)
        )
        if write is None:
            return False
        write_slice(b, write)
        base, source, out = write.base, write.source, b.out.buffer
        span = _span_of(write, b.out)
        if span and base is None:
            self.padded[out], self.negative_zeros[out] = (span, source), span
        elif span and base and base.is_whole and replace(base, buffer=out).is_whole:
            self.link(node, out, _Link(base.buffer, span, source, b))
        return True

    def link(self, node: fx.Node, out: Buffer, link: _Link) -> None:
        if link.source.buffer is link.base or out.span != out.view().numel:
            return
        self.links[out] = link
        if link.base in self.beginnings:
            self.beginnings[out] = self.beginnings[link.base]
        elif link.base not in self.links and node.args[0] not in self.updated:
            self.beginnings[out] = link.base

    def as_write(self, b: Builder, total: Any, term: Any) -> SliceWrite | None:
        """A sum with a padded slice. Adding the zeros changes nothing, once no negative zero is left."""
        out = b.out.buffer
        if not all(
            isinstance(x, View) and replace(x, buffer=out).is_whole and x.is_whole for x in (total, term)
        ):
            return None
        if term.buffer not in self.padded or out.dtype == torch.bool:
            return None
        span, source = self.padded[term.buffer]
        before = self.negative_zeros.get(total.buffer, span)
        self.negative_zeros[out] = None if before is None or before.misses(span) else span
        if before is not None:
            return None
        old, wide = self.nearest(span.of(total.buffer)), opmath(out.dtype)
        new = packed(f"{out.name}__slice", old.sizes, out.dtype, out.device).view()
        adding = replace(b, kernels=[])
        adding.fill(new, lambda index: old[index].to(wide) + source[index].to(wide))
        self.uses.add(*adding.kernels)
        return SliceWrite(total, new, span.dim, span.start)

    def nearest(self, view: Any) -> Any:
        """The same elements from outside the run, if they are all in one place. The strides may differ."""
        if not (
            isinstance(view, View) and view.buffer in self.beginnings and view.dtype == view.buffer.dtype
        ):
            return view
        buffer, index = view.buffer, axes(view.sizes)
        if (place := _index_in(buffer, view.address(index))) is None:
            return view
        extents = list(map(bounds, place))
        while buffer is not self.beginnings[view.buffer]:
            link = self.links[buffer]
            span, (low, high) = link.span, extents[link.span.dim]
            if at_most(span.start, low) and at_most(high + 1, span.end) and link.source.dtype == view.dtype:
                address = link.source.address(put(place, span.dim, shifted(place[span.dim], -span.start)))
                strides = tuple(strides_of(address).get(each, 0) for each in index)
                return View(link.source.buffer, view.dtype, view.sizes, strides, address.attr[0])
            if not (at_most(high + 1, span.start) or at_most(span.end, low)):
                return view
            buffer = link.base
        return replace(view, buffer=buffer)

    def finish(self, kept: Collection[Value]) -> None:
        """Replace the links' kernels, now that all their readers are known."""
        self.write_in_place({*kept, *(value.overwrites for value in self.uses.writers if value.overwrites)})
        replacements: dict[Step, list[Step]] = {}
        for group in self.groups():
            head, last = self.links[group[0]], group[-1]
            last.overwrites = group[0].overwrites
            links = [self.links[each] for each in group]
            replacements |= {kernel: [] for link in links for kernel in link.lowered.kernels}
            latest = {link.span: link for link in links}  # `x[i] += y` writes its row twice
            for link in latest.values():
                replacements[link.lowered.kernels[-1]] = link.copying(link.span.of(last), link.source)
            dim = head.span.dim
            for start, length in _gaps(latest, last.sizes[dim]):
                views = (each.view().narrow(dim, start, length) for each in (last, head.base))
                replacements[head.lowered.kernels[-1]] += head.copying(*views)
        self.uses.steps = [each for step in self.uses.steps for each in replacements.get(step, [step])]

    def write_in_place(self, taken: set[Value]) -> None:
        for new, link in self.links.items():
            old = link.base
            is_own = old in self.links and old.overwrites in (None, self.links[old].base) and old not in taken
            is_own = is_own and isinstance(first := old.storage, Buffer) and first.source != "argument"
            if is_own and not new.overwrites and self.uses.can_overwrite(new, old):
                new.overwrites = old
                taken.add(old)

    def groups(self) -> list[list[Buffer]]:
        """Successive versions of which only the last is read, and whose slices are the same or apart."""
        by_last: dict[Buffer, list[Buffer]] = {}
        for new, link in self.links.items():
            earlier = by_last.get(link.base, []) if new.overwrites is link.base else []
            is_unread = all(
                self.uses.steps[at] in link.lowered.kernels for at in self.uses.readers[link.base]
            )
            others = (span for each in earlier if (span := self.links[each].span) != link.span)
            if earlier and is_unread and all(map(link.span.misses, others)):
                by_last[new] = [*by_last.pop(link.base), new]
            elif new.overwrites in (None, link.base):
                by_last[new] = [new]
        return list(by_last.values())


def _in_long_runs(graph: fx.Graph) -> set[fx.Node]:
    """Fusion deals well with the pieces of a shorter run."""
    lengths: dict[Any, int] = {}
    for node in (node for node in graph.nodes if not node.kwargs):
        adds_a_slice = node.target is aten.add.Tensor and getattr(node.args[-1], "target", None) in _PADDING
        if adds_a_slice or node.target in SLICE_WRITES:
            lengths[node] = 1 + (node.target not in _PADDING and lengths.get(node.args[0], 0))
    found: set[Any] = set()
    for node, length in reversed(lengths.items()):
        if (length > MOST_PIECES or node in found) and node.target not in _PADDING:
            found.update([node, *node.args[: 1 + (node.target is aten.add.Tensor)]])
    return found & lengths.keys()


def _span_of(write: SliceWrite, out: View) -> _Span | None:
    start, length = write.start_in(out), write.source.sizes[write.dim]
    if write.step == 1 and isinstance(start, int) and isinstance(length, int):
        return _Span(write.dim, start, start + length)
    return None


def _index_in(buffer: Buffer, address: Expr) -> list[Expr] | None:
    """The index that has this address, if it can be had without division."""
    dims = [dim for dim, size in enumerate(buffer.sizes) if size != 1]
    dims.sort(key=lambda dim: -hint(buffer.strides[dim]))
    try:
        found = coordinates(
            address, [(buffer.sizes[dim], buffer.strides[dim]) for dim in dims], computed=False
        )
    except Refine:
        return None
    return found and [found[dims.index(dim)] if dim in dims else ZERO for dim in range(len(buffer.sizes))]


def _gaps(spans: Iterable[_Span], size: Size) -> Iterator[tuple[int, Size]]:
    """The start and length of each stretch between them. Some are empty."""
    spans = sorted(spans, key=lambda span: span.start)
    for start, end in zip([0, *(span.end for span in spans)], [*(span.start for span in spans), size]):
        yield start, end - start
