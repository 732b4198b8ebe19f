"""A scatter as a gather: messages are sorted by destination, and each destination reduces its segment.

The sort is stable and nothing is atomic, so every run gives the same bits. Only the indices are sorted: a
message is computed where it is added. So that one long segment can't hold up the device, segments are cut at
each multiple of a chunk's length. A first kernel reduces the piece that begins at each cut:

    sorted keys   0 0 1 | 1 1 1 | 1 2 2
    pieces        0 0     1 1 1   1        by the first kernel, one for each chunk
    the rest          1             2 2    by the second, which also adds a destination's pieces
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxfuse.ir.buffers import View
from fxfuse.ir.expr import TRUE, Expr, apply, const, reduce, where
from fxfuse.ir.index import (
    ZERO,
    affine,
    axis,
    extent,
    flatten,
    inside,
    number,
    quot,
    rem,
    segment,
    shifted,
    substitute,
    within,
)
from fxfuse.ir.reductions import widened
from fxfuse.ir.sizes import Size, at_most, ceil_div, hint, power_of_two_below, product
from fxfuse.lower.table import Builder, Index, axes, need

aten = torch.ops.aten
SHORTEST_CHUNK = 128  # Judged: messages that one program adds in about the time of a launch
LONGEST_CHUNK = 1024  # Judged: a million messages to one place then make a thousand pieces
_SORTS = "groups the indices of an accumulating scatter, which then needs no atomics"


@dataclass(frozen=True)
class Messages:
    kind: str  # of the reduction that combines them
    over: Index  # there is one for each position of these axes
    destination: Index  # in the result. Each is one of those axes, or a `within`
    value: Expr

    @property
    def count(self) -> Size:
        return product(map(extent, self.over))

    @property
    def can_meet(self) -> bool:
        return not set(self.over) <= {ZERO, *self.destination}

    def lanes(self, out: View) -> list[int]:
        """The result's dimensions along which a whole row of messages goes to one row of the result."""
        computed = frozenset().union(*(at.axes for at in self.destination if at.op == "within"))
        plain = (dim for dim, at in enumerate(self.destination) if at.op != "within" and at not in computed)
        return [dim for dim in plain if extent(self.destination[dim]) == out.sizes[dim]]

    def address(self, out: View) -> Expr:
        """Unlike a view's, it keeps the guard of an index into a dimension of size 1."""
        strides = (1 if size == 1 else stride for size, stride in zip(out.sizes, out.strides))
        return affine(out.offset, zip(self.destination, strides))

    def senders(self, out: View) -> list[Expr]:
        """The axes that tell one row of messages from another."""
        lanes = {ZERO, *(self.destination[dim] for dim in self.lanes(out))}
        return [each for each in self.over if each not in lanes]


@dataclass(frozen=True)
class Groups:
    """The rows of messages, in the order of their keys. A key numbers a row of the result."""

    keys: View  # sorted. A message that goes nowhere has the key `rows`
    order: View  # the row of messages that each key came from
    bounds: View  # where each key starts, and the last ends; or if sparse, where each position's key ends
    rows: Size
    are_sparse: bool

    @staticmethod
    def of(b: Builder, messages: Messages, are_sparse: bool) -> Groups:
        """Scatters through the same indices share them."""
        lanes, senders = messages.lanes(b.out), messages.senders(b.out)
        keyed = [dim for dim in range(b.out.ndim) if dim not in lanes]
        sizes, index = [b.out.sizes[dim] for dim in keyed], [messages.destination[dim] for dim in keyed]
        rows = product(sizes)
        dtype = torch.int32 if at_most(rows, torch.iinfo(torch.int32).max) else torch.int64
        is_sent = functools.reduce(operator.and_, (at.args[1] for at in index if at.op == "within"), TRUE)
        key = where(is_sent, flatten(index, sizes).to(dtype), number(rows, dtype))

        shape = tuple(map(extent, senders))
        name = substitute([key], dict(zip(senders, b.shared.setdefault(shape, axes(shape)))))[0]
        if (found := b.shared.get((name, shape, are_sparse))) is None:
            is_wide = _run_bytes(b.out, lanes) >= b.backend.hardware.sector_bytes
            need(is_wide, "an accumulating scatter whose rows are too narrow to be worth a sort")
            found = b.shared[name, shape, are_sparse] = _sorted(b, senders, key, rows, are_sparse)
        return found

    def totals(self, b: Builder, messages: Messages) -> tuple[Index, Expr, Expr]:
        """An index in the result, the reduction of the messages that go there, and whether there are any."""
        out, (count,) = b.out, self.keys.sizes
        lanes = messages.lanes(out)
        keyed = [dim for dim in range(out.ndim) if dim not in lanes]
        index = axes(out.sizes)
        if self.are_sparse:
            rows, start, end = self._at_first_positions([out.sizes[dim] for dim in keyed])
            index = [rows[keyed.index(dim)] if dim in keyed else at for dim, at in enumerate(index)]
        else:
            key = flatten([index[dim] for dim in keyed])
            start, end = self.bounds[[key]], self.bounds[[shifted(key, 1)]]
        row = [index[dim] for dim in lanes]

        chunk = min(max(power_of_two_below(math.sqrt(hint(count))), SHORTEST_CHUNK), LONGEST_CHUNK)
        usual = 1 if self.are_sparse else min(math.ceil(hint(count) / max(hint(self.rows), 1)), chunk // 2)
        if at_most(count, chunk):
            step, length = segment(count, usual), end - start
            value = self._message(b, messages, start, step, length, row)
        else:
            pieces = self._pieces(b, messages, chunk, usual)
            first, last = ((bound + (chunk - 1)) >> (chunk.bit_length() - 1) for bound in (start, end))
            step, rest = segment(chunk + pieces.sizes[0], usual), apply("minimum", end, first * chunk) - start
            length, beyond = rest + (last - first), _position(step) - rest
            piece = within(first + beyond, pieces.sizes[0], (beyond >= 0) & _is_before(step, length))
            own = self._message(b, messages, start, step, rest, row)
            value = where(_is_before(step, rest), own, pieces[[piece, *row]])
        return index, reduce(messages.kind, value, [step], _is_before(step, length)), end > start

    def _at_first_positions(self, sizes: Sequence[Size]) -> tuple[Index, Expr, Expr]:
        """Along the sorted keys: a row of the result and its segment, both void where a key repeats."""
        (count,) = self.keys.sizes
        at = axis(count)
        key, previous, start = self.keys[[at]], shifted(at, -1), _position(at)
        is_new = ~inside(previous, count) | self.keys[[within(previous, count)]].ne(key)
        is_first = is_new & inside(key, self.rows)
        index = [within(each, size, is_first) for each, size in zip(_digits(key, sizes), sizes)]
        return index, start, where(is_first, self.bounds[[at]], start)

    def _pieces(self, b: Builder, messages: Messages, chunk: int, usual: int) -> View:
        """For each chunk, the reduction of its messages that have the same key as its first."""
        sizes = [ceil_div(self.keys.sizes[0], chunk), *(b.out.sizes[dim] for dim in messages.lanes(b.out))]
        (at, *row), step = (index := axes(sizes)), segment(chunk, usual)
        cut = shifted(at, scale=chunk)
        key, start = self.keys[[cut]], _position(cut)
        end = self.bounds[[cut if self.are_sparse else shifted(within(key, self.rows), 1)]]
        length = where(inside(key, self.rows), apply("minimum", end - start, chunk), 0)
        value = self._message(b, messages, start, step, length, row)
        pieces = b.temporary("pieces", sizes, value.dtype)
        b.emit((pieces, index, reduce(messages.kind, value, [step], _is_before(step, length))))
        return pieces

    def _message(
        self, b: Builder, messages: Messages, start: Expr, step: Expr, length: Expr, row: Index
    ) -> Expr:
        """The one at a step of a segment, and at an index along the lanes."""
        (count,), is_there = self.keys.sizes, _is_before(step, length)
        sender = within(self.order[[within(start + _position(step), count, is_there)]], count, is_there)
        senders = messages.senders(b.out)
        indices = {}
        for position in reversed(range(1, len(senders))):
            size, outer = extent(senders[position]), product(map(extent, senders[:position]))
            indices[senders[position]], sender = rem(sender, size), quot(sender, size, outer)
        lanes = (messages.destination[dim] for dim in messages.lanes(b.out))
        indices |= {senders[0]: sender} | {lane: at for lane, at in zip(lanes, row) if lane is not ZERO}
        return widened(substitute([messages.value], indices)[0])


def _sorted(b: Builder, senders: Index, key: Expr, rows: Size, are_sparse: bool) -> Groups:
    count = product(map(extent, senders))
    unsorted = b.temporary("keys", [count], key.dtype)
    b.emit((unsorted, [flatten(senders)], key))
    keys, order = b.temporary("sorted", [count], key.dtype), b.temporary("order", [count], torch.int64)
    b.call(aten.sort.stable, (unsorted,), {"stable": True}, keys, order, reason=_SORTS)
    sought = keys
    if not are_sparse:
        sought = b.temporary("rows", [rows + 1], key.dtype)
        b.fill(sought, lambda index: shifted(index[0]))
    bounds = b.temporary("bounds", sought.sizes, torch.int64)
    b.call(aten.searchsorted.Tensor, (keys, sought), {"right": are_sparse}, bounds, reason=_SORTS)
    return Groups(keys, order, bounds, rows, are_sparse)


def _run_bytes(out: View, lanes: Sequence[int]) -> int:
    """Of the result, that lie side by side along the lanes."""
    run = 1
    for dim in sorted(lanes, key=lambda dim: hint(out.strides[dim])):
        run *= hint(out.sizes[dim]) if hint(out.strides[dim]) == run else 1
    return run * out.dtype.itemsize


def _digits(key: Expr, sizes: Sequence[Size]) -> list[Expr]:
    """The index that a key is the row-major position of."""
    digits = []
    for size in (number(size, key.dtype) for size in sizes[:0:-1]):
        digits.append(apply("fmod", key, size))
        key = apply("quotient", key, size)
    return [key, *digits[::-1]]


def _position(index: Expr) -> Expr:
    return const(0, torch.int64) if index is ZERO else shifted(index).to(torch.int64)


def _is_before(step: Expr, length: Expr) -> Expr:
    """In the form by which a back end knows where the segment's loop may stop."""
    return shifted(step).to(torch.int32) < length.to(torch.int32)
