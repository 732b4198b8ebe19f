"""Compute only what is used: a slice moves up through the ops whose other positions nothing needs.

It is a pass and not a rule, because a residual stream has two users. It can be cut only once both are known
to want the same part of it.
"""

import heapq
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true

from fxfuse._compat.rewriting import faking, is_plain
from fxfuse.frontend.nodes import is_tensor, run_node, tensors_given, tensors_in, value_of
from fxfuse.frontend.rewrite.canonicalize import has_tag
from fxfuse.frontend.rewrite.facts import Facts, Kind, Region
from fxfuse.frontend.rewrite.guards import Miss, require
from fxfuse.frontend.rewrite.passes import BuiltinPass
from fxfuse.frontend.rewrite.record import Recorder
from fxfuse.frontend.rewrite.site import current_site, worthwhile
from fxfuse.frontend.rules.axes import ATTENTION, INDEXING, RESHAPES, Size, index_items, same, source_dims
from fxfuse.ir.symbolic import hint, slowest_first
from fxfuse.lower.barrier import restride

LEAST_SHRINKAGE = 2  # a slice that keeps more than half may cost more in copies than it saves: a judgement
_SUMMED = {"linear": "self", "matmul": "self", "addmm": "mat1"}  # the operand whose last dim is summed over
_READERS = (*_SUMMED, "layer_norm", "rms_norm", "softmax", "log_softmax")
_FACTORIES = ("new_empty", "new_zeros", "new_ones", "new_full")  # these take only a dtype and a device


@dataclass(frozen=True, eq=False)
class Part:
    """The positions from `start` on, in each run of `period` along a dim."""

    dim: int
    start: int  # counts from the end only if the period is dynamic
    length: int
    period: Size

    def equals(self, other: "Part | None") -> bool:
        place = lambda part: (part.dim, part.start, part.length)
        return other is not None and place(self) == place(other) and same(self.period, other.period)

    def shape_in(self, whole: Tensor) -> list[Size]:
        shape: list[Any] = list(whole.shape)
        shape[self.dim] = shape[self.dim] // self.period * self.length
        return shape

    def of(self, whole: Tensor) -> Tensor:
        dim = self.dim
        if same(whole.shape[dim], self.period):
            return whole.narrow(dim, self.start, self.length)
        runs = whole.unflatten(dim, (-1, self.period))
        return runs.narrow(dim + 1, self.start, self.length).flatten(dim, dim + 1)

    def among_zeros(self, values: Tensor) -> Tensor:
        """A contiguous tensor of which `values` is this part."""
        dim, before = self.dim, self.start + (self.period if self.start < 0 else 0)
        later = [0, 0] * (values.dim() - dim - 1)
        padding: list[Any] = [*later, before, self.period - before - self.length]
        return F.pad(values.unflatten(dim, (-1, self.length)), padding).flatten(dim, dim + 1).contiguous()


@dataclass
class _Group:
    """Slices, and the connected nodes of which they need only a part."""

    slices: dict[fx.Node, list[Part]] = field(default_factory=dict)  # the first part of each is what moves
    parts: dict[fx.Node, Part] = field(default_factory=dict)
    sources: dict[fx.Node, dict[fx.Node, Part]] = field(default_factory=dict)  # what each needs of operands


class HoistSlices(BuiltinPass):
    name, numerics = "hoist_slices", "reorder"

    def edit(self, facts: Facts) -> bool:
        changed = False
        for group in _groups(facts):
            rebuilder = _Rebuilder(facts, group)
            try:
                _check(facts, group)
                rebuilder.build()
            except (Miss, GuardOnDataDependentSymNode) as miss:
                rebuilder.discard()
                _note_miss(min(group.slices), str(miss).partition("\n")[0])
            else:
                rebuilder.commit()
                changed = True
        if changed:
            facts.walk()
        return changed


def _note_miss(node: fx.Node, reason: str) -> None:
    if site := current_site():
        site.on_miss(node, reason)


# Which part of each node is needed


def _groups(facts: Facts) -> list[_Group]:
    """Walks up from every slice, and takes each node after all of its users."""
    position = {node: index for index, node in enumerate(facts.graph.nodes)}
    found = _Group()
    pending = [(-position[node], node) for op in INDEXING for node in facts.by_op.get(op, ())]
    seen = {node for _, node in pending}
    heapq.heapify(pending)
    while pending:
        _, node = heapq.heappop(pending)
        first, *others = [found.sources.get(user, {}).get(node) for user in _readers(facts, node)] or [None]
        if first and all(map(first.equals, others)) and (needs := _needs(facts, node, first, found)):
            found.parts[node], found.sources[node] = first, needs
        elif parts := _parts_taken(facts, node):
            found.slices[node], found.sources[node] = parts, {node.all_input_nodes[0]: parts[0]}
        for operand in found.sources.get(node, {}).keys() - seen:
            seen.add(operand)
            heapq.heappush(pending, (-position[operand], operand))
    for node in found.slices:
        if (operand := node.all_input_nodes[0]) not in found.parts:
            _note_miss(node, f"all of {operand} is needed: by another user, or by its own op")
    return _connected(facts, found)


def _readers(facts: Facts, node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if facts.op(user) not in ("size", *_FACTORIES)]


def _connected(facts: Facts, found: _Group) -> list[_Group]:
    groups, left = [], dict.fromkeys(found.parts)
    while left:
        group, pending = _Group(), [next(iter(left))]
        while pending:
            if (node := pending.pop()) in group.sources:
                continue
            group.sources[node] = found.sources[node]
            pending += [each for each in found.sources[node] if each in found.parts]
            if node in found.slices:
                group.slices[node] = found.slices[node]
            else:
                group.parts[node] = found.parts[node]
                del left[node]
                pending += _readers(facts, node)
        groups.append(group)
    return groups


def _parts_taken(facts: Facts, node: fx.Node) -> list[Part]:
    """One for each dim that a slice shortens, the most shortened first. Empty unless it is worth moving."""
    items = index_items(facts, node) if facts.info[node].kind is Kind.PURE else None
    if items is None or not _are_ordinary(facts, node):
        return []
    parts, kept = [], value_of(node).shape
    for dim, ((item, place), size) in enumerate(zip(items, value_of(node.args[0]).shape)):
        start, length, step = (item, 1, 1) if type(item) is int else (item.start or 0, kept[place], item.step)
        if same(length, size):
            continue
        if not (type(start) is type(length) is int and step in (None, 1) and length > 0):
            return []
        if not statically_known_true(start >= -size):
            return []
        parts.append(Part(dim, start % size if type(size) is int else start, length, size))
    parts.sort(key=lambda part: part.length / hint(part.period))
    return parts if parts and parts[0].length * LEAST_SHRINKAGE <= hint(parts[0].period) else []


def _needs(facts: Facts, node: fx.Node, part: Part, found: _Group) -> dict[fx.Node, Part]:
    """The parts of its operands from which this part of a node can be computed, if there are such."""
    op, kind = facts.op(node), facts.info[node].kind
    is_dropout = kind is Kind.RANDOM and op == "dropout" and _is_fresh(tensors_given(node)[0])
    if not (kind in (Kind.PURE, Kind.OVERWRITE) or is_dropout) or not _are_ordinary(facts, node):
        return {}
    is_causal = op == ATTENTION and facts.forms(node)[0].get("is_causal") is not False
    if is_causal and not _sees_every_key(facts, node, part):
        return {}
    # A cut operand may be a view where it was a copy, or a copy where it was a view.
    for operand in node.all_input_nodes:
        for storage in facts.storages(operand):
            writer = node if _target(facts, node) is operand else storage.last_write
            is_cut = writer is node or (writer in found.parts and _target(facts, writer) is operand)
            if not is_cut and facts.may_change_after(storage, node):
                return {}
    dims = source_dims(facts, node, part.dim, part.period)
    return {operand: replace(part, dim=dim) for operand, dim in dims.items()}


def _are_ordinary(facts: Facts, node: fx.Node) -> bool:
    nodes = [node, *node.all_input_nodes]
    tensors = tensors_in(list(map(value_of, nodes)))
    is_stale = any(storage.stale for each in nodes for storage in facts.storages(each))
    return not is_stale and all(is_plain(x) and not x.is_complex() for x in tensors)


def _is_fresh(x: Tensor) -> bool:
    """Laid out as `among_zeros` lays it out. Which number an element draws depends on that."""
    return x.is_contiguous() and same(x.storage_offset(), 0)


def _target(facts: Facts, node: Any) -> Any:
    """The operand that a node overwrites."""
    info = facts.info[node]
    return info.call.args[0] if info.call and info.kind is Kind.OVERWRITE else None


def _sees_every_key(facts: Facts, attention: fx.Node, part: Part) -> bool:
    """Whether the part is causal attention's last query, which needs no mask."""
    form = facts.forms(attention)[0]
    if form.get("is_causal") is not True or form.get("attn_mask", True) is not None:
        return False
    is_last = part.length == 1 and (part.start == -1 or same(part.start + 1, part.period))
    return is_last and all(same(value_of(form[name]).shape[-2], part.period) for name in ("query", "key"))


def _check(facts: Facts, group: _Group) -> None:
    is_current = all(node in facts.info for needs in group.sources.values() for node in needs)
    require(is_current, "one of its operands has just been replaced")
    saved = _terms_saved(facts, group)
    worthwhile(lambda site: saved > site.backend.hardware.launch_terms, "it would save no large matmul")
    stands_alone = all(_may_lose_its_base(facts, node, group) for node in group.slices)
    require(stands_alone, "the slice is written to, or something can see the rest of its memory")


def _terms_saved(facts: Facts, group: _Group) -> int:
    """In matmuls. Fusion already computes only the used part of elementwise ops."""
    saved = 0.0
    for node, part in group.parts.items():
        op, form = facts.op(node), facts.forms(node)[0]
        if op in _SUMMED or op == ATTENTION:
            terms = (
                value_of(form["key"]).shape[-2] if op == ATTENTION else value_of(form[_SUMMED[op]]).shape[-1]
            )
            saved += hint(value_of(node).numel() * terms) * (1 - part.length / hint(part.period))
    return round(saved)


def _may_lose_its_base(facts: Facts, node: fx.Node, group: _Group) -> bool:
    """Whether nothing can tell a slice from a tensor of its own with the same strides."""
    (storage,) = facts.storages(node)
    if storage.lent or storage.raw or facts.may_change_after(storage, node):
        return False
    if not storage.escapes:
        return True
    while bases := [each for each in node.all_input_nodes if storage in facts.storages(each)]:
        node = bases[0]
        if node not in group.parts or len(_readers(facts, node)) > 1:
            return False
    return True


# Computing only that part


class _Rebuilder:
    """Puts a smaller twin before each node of a group, in that node's grad and autocast mode."""

    def __init__(self, facts: Facts, group: _Group) -> None:
        self.facts, self.graph, self.group = facts, facts.graph, group
        self.twins: dict[fx.Node, fx.Node] = {}
        users = [user for node in group.parts for user in node.users]
        self.sizes = [user for user in users if facts.op(user) == "size"]  # which stay those of the whole
        self.added: dict[fx.Node, Region] = {}

    def build(self) -> None:
        like = value_of(next(iter(self.group.slices)))
        for node in sorted([*self.group.sources, *self.sizes]):
            before, region = node.prev, self.facts.info[node].region
            try:
                with self.graph.inserting_before(node), region.entered(), faking(like):
                    self.twins[node] = self._twin(node)
            finally:
                while (before := before.next) is not node:
                    before.meta = {**node.meta, **before.meta}
                    self.added[before] = region

    def discard(self) -> None:
        for node in reversed(self.added):
            self.graph.erase_node(node)

    def commit(self) -> None:
        for node in self.sizes:
            node.replace_all_uses_with(self.twins[node])
            self.facts.erase(node)
        for node, region in self.added.items():
            self.facts.adopt([node], region)
        for node in sorted(self.group.sources, reverse=True):
            if node in self.group.slices:
                self.facts.replace(node, self.twins[node])
            elif node.users:  # only factories are left
                self.facts.redirect(node, self.twins[node])
            self.facts.erase(node)

    def _twin(self, node: fx.Node) -> fx.Node:
        facts, op, old = self.facts, self.facts.op(node), value_of(node)
        if op == "size":
            sizes = fx.node.map_aggregate(
                list(old) if isinstance(old, tuple) else old, Recorder(self.graph, []).node_of
            )
            require(isinstance(sizes, list | fx.Node))
            return self._add("call_function", torch.Size, (sizes,), {}) if isinstance(sizes, list) else sizes
        if any(not is_tensor(each) and each not in self.group.parts for each in self.group.sources[node]):
            return self._record(self.group.parts[node].of, self._copy(node, {}))  # one of several results
        cut = {
            operand: self.twins[operand] if operand in self.group.parts else self._record(part.of, operand)
            for operand, part in self.group.sources[node].items()
        }
        first = next(iter(cut.values()))
        if node in self.group.slices:
            return self._slice(node, first)
        part = self.group.parts[node]
        if op in RESHAPES:
            return self._record(lambda x: x.reshape(part.shape_in(old)), first)
        if facts.info[node].kind is Kind.RANDOM:  # it stays at full size, to draw what eager draws
            whole = self._record(part.among_zeros, first)
            return self._record(part.of, self._copy(node, dict.fromkeys(cut, whole)))
        if target := _target(facts, node):
            cut[target] = self._record(torch.clone, cut.get(target, target))
        if op == ATTENTION and _sees_every_key(facts, node, part):
            form = facts.forms(node)[0]
            rest = {name: form[name] for name in ("scale", "enable_gqa")}
            return self._add(
                "call_function", F.scaled_dot_product_attention, (first, form["key"], form["value"]), rest
            )
        return self._copy(node, cut)

    def _slice(self, node: fx.Node, cut: fx.Node) -> fx.Node:
        old = value_of(node)

        def finish(x: Tensor) -> Tensor:
            for part in self.group.slices[node][1:]:
                x = part.of(x)
            return x.reshape(old.shape)

        twin = self._record(finish, cut)
        new = value_of(twin)
        require((new.dtype, new.requires_grad) == (old.dtype, old.requires_grad))
        if all(map(self._only_reads, node.users)) and _long_dims(new) == _long_dims(old):
            return twin
        twin = self._record(lambda x: restride(x, old.stride()), twin)
        twin.meta["example_value"] = old  # whose storage the views of it have
        return twin

    def _only_reads(self, user: fx.Node) -> bool:
        """Whether it never returns its operand, and minds only the order of its strides."""
        op = self.facts.op(user)
        computes = op in _READERS or has_tag(op, "pointwise") or has_tag(op, "reduction")
        return computes and self.facts.storages(user) != self.facts.storages(user.all_input_nodes[0])

    def _record(self, function: Any, operand: fx.Node) -> fx.Node:
        with Recorder(self.graph, [operand]) as recorder:
            result = function(value_of(operand))
        return recorder.node_of(result)

    def _copy(self, node: fx.Node, operands: dict[fx.Node, fx.Node]) -> fx.Node:
        return self._add(
            node.op, node.target, *fx.map_arg((node.args, node.kwargs), lambda x: operands.get(x, x))
        )

    def _add(self, how: str, target: Any, args: Any, kwargs: Any) -> fx.Node:
        node = self.graph.create_node(how, target, args, kwargs)
        node.meta["example_value"] = run_node(node, value_of)
        return node


def _long_dims(x: Tensor) -> list[int]:
    """In the order of memory."""
    return [dim for dim in slowest_first(x) if not same(x.shape[dim], 1)]
