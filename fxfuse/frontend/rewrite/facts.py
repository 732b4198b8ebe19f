"""What one walk over Dynamo's graph tells: each node's op, effects, storage, and grad and autocast mode."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import rewriting as compat
from fxfuse._compat.storage import storage_of
from fxfuse.frontend.nodes import tensors_given, tensors_in, value_of
from fxfuse.frontend.rewrite.canonicalize import TorchCall, call_of, has_tag, written_by

SCALARS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
RETIRED = (
    "fxfuse_retired"  # in the meta of a node that no rule may replace, as when it stays for its gradient
)
_DEVICES = ("cpu", "cuda")
# Ops that draw random numbers, although no tag of theirs says so.
_HIDDEN_DRAWS = ("dropout", "gumbel", "fractional_max_pool", "multi_head_attention", "lowrank", "lobpcg")
_RAW = ("as_strided", "as_strided_copy", "as_strided_scatter", "storage_offset", "_base")
_RELABELS = ("requires_grad", "detach", "swapaxes", "transpose")
# In place, these keep their operand's dtype, so they are not their out-of-place forms.
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_xor", "logical_not")
_ACCUMULATORS = ("addmm", "baddbmm", "masked_fill", "leaky_relu", "hardswish", "cumsum", "tril", "triu")


class Kind(Enum):
    PURE = "has no effect"
    RANDOM = "draws random numbers"
    OVERWRITE = "overwrites a tensor that nothing reads afterwards"
    EFFECT = "writes to a tensor that something else can see, or has another effect"
    OPAQUE = "is not an op on plain tensors"


@dataclass(frozen=True, eq=False)
class Region:
    """A stretch of the graph with no visible write and no change of mode. A match stays inside one."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    opener: fx.Node | None = None

    @staticmethod
    def current() -> Region:
        dtypes = [(at, torch.get_autocast_dtype(at)) for at in _DEVICES if torch.is_autocast_enabled(at)]
        return Region(torch.is_grad_enabled(), tuple(dtypes))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        # `torch.autocast` would turn itself off where there is no GPU, although the tensors are fake.
        before = [(at, torch.is_autocast_enabled(at), torch.get_autocast_dtype(at)) for at in _DEVICES]
        dtypes = dict(self.autocast)
        try:
            _set_autocast([(each, each in dtypes, dtypes.get(each, dtype)) for each, _, dtype in before])
            with torch.set_grad_enabled(self.grad):
                yield
        finally:
            _set_autocast(before)
            if dtypes:
                torch.clear_autocast_cache()


def _set_autocast(states: list[tuple[str, bool, torch.dtype]]) -> None:
    for device, enabled, dtype in states:
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


@dataclass(slots=True, eq=False)
class Storage:
    external: bool = False  # it belongs to the caller
    lent: bool = False  # a custom op has seen it, and may write to it in any later call
    escapes: bool = False  # the caller, or code that can't be read, gets to see it
    raw: bool = False  # an op looks past the elements of a view of it
    viewed: bool = False
    stale: bool = False  # a shape was changed in place, so example values show only the last one
    last_write: fx.Node | None = None
    merged: Storage | None = None

    def current(self) -> Storage:
        found = self
        while found.merged is not None:
            found = found.merged
        self.merged = None if found is self else found
        return found

    def written_after(self, node: fx.Node) -> bool:
        return self.last_write is not None and self.last_write > node


@dataclass(slots=True)
class Info:
    call: TorchCall | None
    kind: Kind
    region: Region
    storages: list[Storage]
    forms: list[dict[Any, Any]] | None = None
    marks: set[Any] | None = None


class Facts:
    def __init__(self, graph: fx.Graph, region: Region) -> None:
        self.graph, self.start = graph, region
        self.walk()

    def walk(self) -> None:
        graph, region = self.graph, self.start
        self.info: dict[fx.Node, Info] = {}
        self.by_op: dict[str, dict[fx.Node, None]] = defaultdict(dict)
        self.untracked: fx.Node | None = None  # if set, nothing in this graph may be rewritten
        self.custom_calls: dict[fx.Node, None] = {}  # in the graph's order
        self._storages: dict[int, Storage] = {}
        self._alive: list[Any] = []  # storages are known by their address, which must not be reused
        latest: dict[fx.Node, fx.Node] = {}
        for node in graph.nodes:
            unpacks = node.target is operator.getitem and isinstance(value_of(node.args[0]), tuple | list)
            if unpacks and not node.users:
                graph.erase_node(node)  # Dynamo unpacks every tuple. These would count as users.
                continue
            if latest:
                # An in-place op returns its operand. Naming the result makes the order of reads explicit.
                for old in [each for each in node.all_input_nodes if each in latest]:
                    node.replace_input_with(old, _last(latest, old))
            info = self._visit(node, region)
            if "::" in self.op(node) and not self.op(node).startswith("fxfuse::"):
                self.custom_calls[node] = None
                for storage in (*self.storages(node), *self._operands(node)):
                    storage.lent = True
            if info.kind is Kind.OVERWRITE:
                assert info.call is not None
                latest[info.call.args[0]] = node
            elif info.kind is Kind.EFFECT:
                region = self.region_after(node, region)

    def storage(self, tensor: Tensor) -> Storage:
        key = storage_of(tensor)
        if key not in self._storages:
            self._storages[key] = Storage()
            self._alive.append(tensor)
        return self._storages[key].current()

    def storages(self, node: fx.Node) -> list[Storage]:
        return [each.current() for each in self.info[node].storages]

    def custom_calls_between(self, first: fx.Node, last: fx.Node) -> list[fx.Node]:
        return [call for call in self.custom_calls if first < call < last]

    def may_change_after(self, storage: Storage, node: fx.Node) -> bool:
        """A custom op may write to memory that it was not given, such as a result of an earlier call."""
        last_call = next(reversed(self.custom_calls), node)
        return storage.written_after(node) or ((storage.external or storage.lent) and last_call > node)

    def marks(self, node: fx.Node) -> set[Any]:
        """The ops that feed a node and the numbers that it is given, which rule out most patterns at once."""
        info = self.info[node]
        if info.marks is None:
            inputs = node.all_input_nodes
            inputs += [each.args[0] for each in inputs if each.target is operator.getitem]  # type: ignore[misc]
            given = (*info.call.args, *info.call.kwargs.values()) if info.call else ()
            info.marks = {*map(self.op, inputs), *(x for x in given if type(x) in (int, float))}
        return info.marks

    def forms(self, node: fx.Node) -> list[dict[Any, Any]]:
        info = self.info[node]
        if info.forms is None:
            info.forms = info.call.forms() if info.call else []
            for form in info.forms[:1] if self.op(node) == "to" else ():
                # `x.type_as(y)` is also `x.to(y.dtype)`.
                if "other" in form and value_of(form["other"]).device == value_of(form["self"]).device:
                    rest = {name: value for name, value in form.items() if name != "other"}
                    info.forms.append({**rest, "dtype": value_of(form["other"]).dtype})
        return info.forms

    def op(self, node: Any) -> str:
        call = self.info[node].call if isinstance(node, fx.Node) else None
        return call.op if call else ""

    def adopt(self, nodes: list[fx.Node], region: Region) -> None:
        """Take in the nodes of a replacement. One that works in place is not rewritten further."""
        kinds = {self._visit(node, region).kind for node in nodes}
        if kinds & {Kind.EFFECT, Kind.OVERWRITE}:
            for node in nodes:
                self.info[node].kind = Kind.OPAQUE

    def replace(self, old: fx.Node, new: fx.Node, keep: fx.Node | None = None) -> None:
        """Give `old`'s users, except `keep`, the value `new`."""
        self.redirect(old, new, keep)
        # Views of the old value keep its storage in their example values.
        self._merge(self.storage(value_of(old)), self.storage(value_of(new)))

    def redirect(self, old: fx.Node, new: fx.Node, keep: fx.Node | None = None) -> None:
        """The same, for users of which none is a view."""
        for user in old.replace_all_uses_with(new, lambda user: user is not keep):
            info = self.info[user]
            if info.call is not None:
                call = call_of(user)
                assert call is not None
                info.call.args, info.call.kwargs, info.forms, info.marks = call.args, call.kwargs, None, None

    def _merge(self, source: Storage, sink: Storage) -> None:
        if source is not sink:
            source.merged = sink
            sink.external |= source.external
            sink.lent |= source.lent
            sink.escapes |= source.escapes
            sink.raw |= source.raw
            sink.last_write = max(filter(None, (source.last_write, sink.last_write)), default=None)

    def retire(self, node: fx.Node) -> None:
        """Keep a replaced node from being matched again."""
        node.meta[RETIRED] = True
        self.by_op[self.op(node)].pop(node, None)

    def erase(self, node: fx.Node) -> None:
        self.by_op[self.op(node)].pop(node, None)
        self.custom_calls.pop(node, None)
        del self.info[node]
        self.graph.erase_node(node)

    def _visit(self, node: fx.Node, region: Region) -> Info:
        call = call_of(node)
        value = value_of(node)
        results = tensors_in(value)
        count = len(self._storages)
        storages = [self.storage(each) for each in results if compat.is_plain(each)]
        plain = 0 < len(storages) == len(results)
        info = self.info[node] = Info(call, Kind.OPAQUE, region, storages)
        if node.op in ("placeholder", "get_attr"):
            for storage in self.storages(node):
                storage.external = True
            return info
        if getattr(node.target, "__name__", node.target) in compat.UNTRACKED:
            self.untracked = node
        if call is None or not (plain or _is_number(value) or call.inplace):
            if node.op == "output" or not _is_number(value) or self._operands(node):
                info.kind = Kind.EFFECT
                for storage in storages:
                    storage.viewed = True
                for storage in self._operands(node):
                    storage.escapes = storage.viewed = True
                    storage.last_write = storage.last_write if node.op == "output" else node
            return info
        if call.op in _RAW:
            for storage in self._operands(node):
                storage.escapes = storage.raw = True
        if call.inplace and call.args and isinstance(value_of(call.args[0]), SCALARS):
            call.inplace = False  # `total += x`, where total is still the number 0
        if call.rank and call.op == "transpose" and plain and value.dim() != 2:
            call.op, call.args, call.rank = "T", call.args[:1], None
        if written := written_by(node, call):
            info.kind = Kind.OVERWRITE if plain and self._is_private(node, call, region) else Kind.EFFECT
            for storage in (storage for each in written for storage in self.storages(each)):
                storage.last_write = node
                storage.stale |= call.op in _RELABELS or has_tag(call.op + "_", "inplace_view")
        elif plain:
            for storage in storages if len(self._storages) - count < len(storages) else ():
                storage.viewed = True
            if "unbacked_bindings" not in node.meta:
                info.kind = Kind.RANDOM if self._draws(node, call) else Kind.PURE
            if call.op == "dropout" and info.kind is Kind.PURE:
                # Idle dropout returns its argument, although on torch 2.11 the example value is a copy.
                node.meta["example_value"] = source = value_of(call.args[0])
                self._merge(storages[0], self.storage(source))
                self.storage(source).viewed = True
        if plain and RETIRED not in node.meta:
            self.by_op[call.op][node] = None
        return info

    def _operands(self, node: fx.Node) -> list[Storage]:
        return [storage for each in node.all_input_nodes for storage in self.storages(each)]

    def _is_private(self, node: fx.Node, call: TorchCall, region: Region) -> bool:
        """Whether nothing can tell an in-place op from its out-of-place form."""
        result = value_of(node)
        elementwise = has_tag(call.op, "pointwise") and call.op not in _TESTS
        if not call.inplace or not call.args or not (elementwise or call.op in _ACCUMULATORS):
            return False
        operands = tensors_given(node)
        storage = self.storage(result)
        return (
            not (storage.external or storage.lent or storage.viewed or storage.stale)
            and all(compat.is_plain(each) and each.dtype in (result.dtype, torch.bool) for each in operands)
            and (region.grad or not result.requires_grad)
            and not self._draws(node, call)
        )

    def _draws(self, node: fx.Node, call: TorchCall) -> bool:
        if not _may_draw(call.op):
            return False
        form = self.forms(node)[0]
        chance = form.get("dropout_p", form.get("p") if "dropout" in call.op else None)
        return chance != 0 and form.get("train") is not False

    def region_after(self, node: fx.Node, region: Region) -> Region:
        region = replace(region, opener=node)
        args: Any = node.args
        if node.target is compat.SET_GRAD:
            return replace(region, grad=args[0])
        if node.target is compat.ENTER_INFERENCE:
            return replace(region, grad=not args[0])
        if node.target is compat.ENTER_AUTOCAST:
            device, dtype, enabled = args[:3]
            dtypes = dict(region.autocast)
            inherited = dtypes.pop(device, None) or torch.get_autocast_dtype(device)
            if enabled:
                dtypes[device] = dtype or inherited
            return replace(region, autocast=tuple(dtypes.items()))
        if node.target is compat.EXIT_INFERENCE:
            return replace(region, grad=self.info[args[0]].region.grad)
        if node.target is compat.EXIT_AUTOCAST:
            return replace(region, autocast=self.info[args[0]].region.autocast)
        return region


def _is_number(value: Any) -> bool:
    """Or several, as `x.size()` is."""
    return isinstance(value, SCALARS) or (isinstance(value, tuple) and all(map(_is_number, value)))


def _last(latest: dict[fx.Node, fx.Node], start: fx.Node) -> fx.Node:
    node = start
    while node in latest:
        node = latest[node]
    latest[start] = node
    return node


@functools.cache
def _may_draw(op: str) -> bool:
    hides_a_draw = any(name in op for name in _HIDDEN_DRAWS) and "backward" not in op
    return has_tag(op, "nondeterministic_seeded") or hides_a_draw
