"""Putting a replacement in a match's place: whole, or not at all."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import rewriting as compat
from fxfuse._compat.storage import storage_of
from fxfuse.frontend.nodes import is_tensor, tensors_in, value_of
from fxfuse.frontend.rewrite import ops
from fxfuse.frontend.rewrite.canonicalize import call_of, has_tag
from fxfuse.frontend.rewrite.definitions import Rule
from fxfuse.frontend.rewrite.facts import Facts, Kind
from fxfuse.frontend.rewrite.guards import Miss, NoGradient, describe
from fxfuse.frontend.rewrite.match import Match, known_equal
from fxfuse.frontend.rewrite.placement import late_inputs, restrided
from fxfuse.frontend.rewrite.record import Recorder
from fxfuse.ir.backend import Backend
from fxfuse.ir.symbolic import slowest_first

INHERITED = "fxfuse_inherited"  # in a node's meta: anything else that its replacement's nodes are to carry
# What tells where a node came from. AOTAutograd and the generated kernels carry these along.
_PROVENANCE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom", INHERITED)
# Besides pointwise ops and reductions, these read any layout and never return a view.
_READERS = ("matmul", "linear", "addmm", "baddbmm", "cat", "softmax", "log_softmax", "layer_norm")


class Patch:
    """The replacement's nodes. They stand before the last of the match's roots, unused until `commit`."""

    def __init__(self, rule: Rule, match: Match, facts: Facts, backend: Backend) -> None:
        self.rule, self.match, self.facts, self.backend = rule, match, facts, backend
        self.roots, self.last = match.roots, max(match.roots)
        self.inputs, self.region = match.inputs(), facts.info[match.root].region
        self.needs_grad = any(map(self._needs_grad, self.roots))
        self.keeps = rule.keep_gradient and self.needs_grad
        self.dying = set(self.roots) if self.keeps else match.dying()
        # They end up before this node, which is the first that may need one of them.
        users = self.roots if self.keeps else {*(x for root in self.roots for x in root.users)} - self.dying
        self.anchor = min([self.last, *users])
        self.launches = False
        self.results = list(self.roots)
        self._before = self.last.prev
        self._late: list[fx.Node] = []
        self._restrided: dict[fx.Node, Any] = {}

    def build(self) -> None:
        """Raises Miss, or whatever the replacement raises, and then leaves the graph as it was."""
        self._check_match()
        self._late = late_inputs(self.match, self.anchor, self.facts)
        like = value_of(self.last)
        with self.discarded_on_error():
            with self.facts.graph.inserting_before(self.last), self.region.entered(), compat.faking(like):
                self._record()
            self._check_autocast()
            self._check_promotion()

    @contextlib.contextmanager
    def discarded_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.discard()
            raise

    def nodes(self) -> list[fx.Node]:
        found, node = [], self._before.next
        while node is not self.last:
            found.append(node)
            node = node.next
        return found

    def discard(self) -> None:
        for node in reversed(self.nodes()):
            self.facts.graph.erase_node(node)

    def commit(self) -> list[fx.Node]:
        """Returns the new nodes."""
        facts, results, nodes = self.facts, self.results, self.nodes()
        for node in (*self._late, *nodes):
            self.anchor.prepend(node)
        facts.adopt(nodes, self.region)
        if self.keeps:
            results = list(map(self._with_gradient, results, self.roots))
            nodes += results
        for node in nodes:
            node.meta.update({key: self.last.meta[key] for key in _PROVENANCE if key in self.last.meta})
        for root, result in zip(self.roots, results):
            facts.replace(root, result, keep=result)
        for node in self._restrided.keys() - self.roots:
            node.meta["example_value"] = self._restrided[node]
        unused = [node for node in nodes if facts.info[node].kind is Kind.PURE]
        for node in sorted({*unused, *self.dying}, reverse=True):
            if not node.users:
                facts.erase(node)
        return [node for node in nodes if node in facts.info]

    def _with_gradient(self, result: fx.Node, root: fx.Node) -> fx.Node:
        op = torch.ops.fxfuse.with_gradient_of.default
        with self.facts.graph.inserting_after(root):
            node = self.facts.graph.call_function(op, (result, root))
        with compat.faking(value_of(root)), torch.enable_grad():
            node.meta["example_value"] = op(value_of(result), value_of(root))
        self.facts.adopt([node], self.region)
        self.facts.retire(root)
        return node

    def _needs_grad(self, root: fx.Node) -> bool:
        differentiable = any(each.requires_grad for each in self._input_tensors())
        return self.region.grad and differentiable and bool(getattr(value_of(root), "requires_grad", False))

    def _input_tensors(self) -> list[Tensor]:
        return tensors_in([value_of(node) for node in self.inputs])

    def _check_match(self) -> None:
        facts, nodes = self.facts, self.match.nodes
        if not all(map(is_tensor, self.roots)):
            raise Miss("the pattern's result is not one tensor: unpack it, and return a tuple")
        if not all(compat.is_plain(each) and not each.is_complex() for each in self._input_tensors()):
            raise Miss("an operand is complex, sparse or of a tensor subclass")
        if any(storage.stale for node in (*nodes, *self.inputs) for storage in facts.storages(node)):
            raise Miss("one of its tensors has its shape or requires_grad changed in place")
        if self.rule.exclusive and (used := set(nodes) - self.match.dying()):
            raise Miss(f"{min(used)} is needed elsewhere too")
        for node in nodes:
            takes_over = self.rule.numerics == "relaxed" and node in self.dying
            if facts.info[node].kind is Kind.RANDOM and not takes_over:
                raise Miss(f"{node} draws random numbers, which only a relaxed rule may take over")
        for node in self.inputs:
            if not any(storage.last_write for storage in facts.storages(node)):
                continue
            for user in node.users:
                info = facts.info[user]
                overwrites = info.kind is Kind.OVERWRITE and info.call and info.call.args[0] is node
                if overwrites and user < self.last and user not in self.dying:
                    raise Miss(f"{user} overwrites {node}, which the replacement would read")

    def _record(self) -> None:
        recorder = Recorder(self.facts.graph, self.inputs)
        with recorder, compat.triton_launches(self._note_launch):
            detached = {node: _detach(value_of(node)) for node in self.inputs} if self.keeps else {}
            new = self.rule.replacement(**self.match.values(lambda node: detached.get(node, value_of(node))))
        is_tuple, count = self.match.pattern.is_tuple, len(self.roots)
        results = list(new) if is_tuple and isinstance(new, tuple | list) else [new]
        if len(results) != count or not all(isinstance(each, Tensor) for each in results):
            wanted = f"a tuple of {count} tensors" if is_tuple else "a tensor"
            raise TypeError(f"a replacement must return {wanted}, not {describe(new)}")
        if self.launches:
            self.discard()
            recorder = Recorder(self.facts.graph, self.inputs)
            with recorder:
                results = self._call_by_name(results)
        for position, (root, new) in enumerate(zip(self.roots, results)):
            self._check_result(root, new, recorder)
            fix = self._fix_for(root, new, results[:position] + results[position + 1 :])
            with recorder:
                new = fix(new)
            self.results[position] = recorder.node_of(new)

    def _note_launch(self, *launch: Any) -> None:
        self.launches = True

    def _call_by_name(self, results: list[Tensor]) -> list[Tensor]:
        """The whole replacement as one op. Only a rule's own source says what its kernels read and write."""
        if self.needs_grad and not self.keeps:
            raise NoGradient("a Triton kernel has no gradient")
        if len({*map(storage_of, results)} - {*map(storage_of, self._input_tensors())}) < len(results):
            raise Miss("a replacement that launches a Triton kernel must return a new tensor")
        tensors = [node for node in self.inputs if isinstance(value_of(node), Tensor)]
        sizes = [node for node in self.inputs if isinstance(value_of(node), torch.SymInt)]
        if len(tensors) + len(sizes) < len(self.inputs):
            raise Miss("a Triton kernel cannot be given a float that changes between calls")
        replacement = self.rule.replacement
        places = {node: _Position(i) for i, node in enumerate(tensors + sizes)}
        template = self.match.values(places.__getitem__)

        def launcher(tensors: list[Tensor], sizes: list[int]) -> Any:
            given: list[Any] = [*tensors, *sizes]
            filled: Any = fx.node.map_aggregate(template, lambda x: given[x] if type(x) is _Position else x)
            return replacement(**filled)

        label = " ".join([self.rule.name, *(f"{describe(x)} strides {x.stride()}" for x in results)])
        name = ops.register_launcher((self.rule, label, repr(template)), label, launcher, self.backend)
        values = [_detach(value_of(node)) for node in tensors], [value_of(node) for node in sizes]
        if self.match.pattern.is_tuple:
            return torch.ops.fxfuse.triton_replacement.several(name, *values)
        return [torch.ops.fxfuse.triton_replacement.default(name, *values)]

    def _check_result(self, root: fx.Node, new: Tensor, recorder: Recorder) -> None:
        old = value_of(root)
        if new.dtype != old.dtype or not known_equal(new.shape, old.shape):
            raise Miss(f"the replacement gives {describe(new)} where the pattern gives {describe(old)}")
        if new.device != old.device or not compat.is_plain(new):
            raise Miss(f"the replacement gives a {new.layout} tensor on {new.device}, not on {old.device}")
        if self.keeps or new is old:
            return
        if not self._needs_grad(root):
            if new.requires_grad and (not old.requires_grad or id(new) in map(id, self._input_tensors())):
                raise Miss("the replacement would pass on a gradient that the pattern stops")
        elif recorder.no_gradient:
            raise NoGradient(recorder.no_gradient)
        elif not new.requires_grad:
            raise Miss("a gradient is needed here, and the replacement stops it")
        elif self.nodes():
            for node in self.inputs:
                writes = [each for each in self.facts.storages(node) if each.written_after(self.anchor)]
                if writes and node not in self._overwritten():
                    raise Miss(f"the backward may need {node}, which {writes[0].last_write} overwrites")

    def _overwritten(self) -> list[fx.Node]:
        """The nodes whose storage the match itself takes over."""
        calls = [self.facts.info[node].call for node in self.dying]
        return [call.args[0] for call in calls if call and call.inplace]

    def _fix_for(self, root: fx.Node, new: Tensor, siblings: list[Tensor]) -> Callable[[Tensor], Tensor]:
        """What must be done to `new` so that it has the old value's strides, and aliases as that did."""
        facts, old = self.facts, value_of(root)
        old_storage, storage = facts.storage(old), facts.storage(new)
        if new is old and not self.keeps and not self._overwritten():
            return lambda x: x  # the pattern returned its argument itself
        same_layout = known_equal(new.stride(), old.stride())
        inputs = [*self._input_tensors(), *siblings]
        bare = any(new is each for each in inputs)
        # A node of its own keeps the result a distinct object, and sums its gradients in eager's order.
        uses = len(root.users) + sum(len(node.users) - 1 for node in self.inputs if value_of(node) is new)
        distinct = bare and (old_storage.escapes or (self.needs_grad and uses > 2))
        keep = (lambda x: x.view_as(x)) if distinct else (lambda x: x)
        same_place = known_equal([new.storage_offset()], [old.storage_offset()])
        if storage_of(new) == storage_of(old) and same_layout and same_place and not self.keeps:
            return keep

        exposed = (
            old_storage.escapes
            or old_storage.written_after(root)
            or (old_storage.lent and facts.may_change_after(old_storage, root))
        )
        others = {*self.inputs, *self.match.nodes} - self.dying - {*self._overwritten()}
        if facts.op(root) == "getitem" and not is_tensor(whole := root.all_input_nodes[0]):
            others = {*others, *whole.users} - {whole}  # a tuple shows its items only to those who pick them
        others = {*others, *self.roots} - {root}
        is_shared = lambda: any(old_storage in facts.storages(node) for node in others)
        if exposed and (not _fills_storage(old) or is_shared()):
            raise Miss(f"{root} is a view that is returned or written to, so it must keep its storage")
        if not compat.is_dense(old):
            if not same_layout and not (self._only_read(root) and slowest_first(new) == slowest_first(old)):
                raise Miss(f"{root} is not dense, and its users may depend on its strides")
            same_layout = True
        borrowed = any(storage is facts.storage(each) for each in inputs)
        copy = borrowed and (exposed or self.keeps or facts.may_change_after(storage, root))
        copy |= exposed and not _fills_storage(new)
        # The replacement's last op may have saved its result for the backward.
        copy |= self.needs_grad and not self.keeps and old_storage.written_after(root)
        if not copy and (same_layout or (siblings and not exposed and self._can_restride(root, new))):
            return keep
        if bare and facts.op(root) == "clone":
            raise Miss("this copy is needed")
        if same_layout and compat.is_dense(new):
            return lambda x: x.clone()
        if known_equal(old.stride(), compat.contiguous_strides(old.shape)):
            return lambda x: x.clone(memory_format=torch.contiguous_format)
        return lambda x: x.new_empty_strided(old.shape, old.stride()).copy_(x)

    def _can_restride(self, root: fx.Node, new: Tensor) -> bool:
        """Several results are often parts of one tensor, and to copy them apart would undo the gain."""
        if self.rule.numerics == "exact" or self.keeps:  # a user's sum may go by its operand's layout
            return False
        values = restrided(root, {**self._restrided, root: new}, self.dying, self.facts)
        self._restrided = values or self._restrided
        return values is not None

    def _only_read(self, root: fx.Node) -> bool:
        names = [self.facts.op(user) for user in root.users]
        return all(op in _READERS or has_tag(op, "pointwise") or has_tag(op, "reduction") for op in names)

    def _check_autocast(self) -> None:
        """Autocast picks a dtype for each op, so it may treat the pattern and the replacement unequally."""
        if not self.region.autocast or self.rule.numerics == "relaxed":
            return
        before, after = (
            {each.dtype for node in nodes for each in tensors_in(value_of(node)) if each.is_floating_point()}
            for nodes in ([*self.match.nodes, *self.inputs], self.nodes())
        )
        if not after <= before or (self.rule.numerics == "exact" and len(before) > 1):
            raise Miss("autocast changes the dtype of its ops")

    def _check_promotion(self) -> None:
        """In `a + (b + c)` for `(a + b) + c`, two half-precision operands may meet before a wider one."""
        floats = {each.dtype for each in self._input_tensors() if each.is_floating_point()}
        if self.rule.numerics != "reorder" or len(floats) < 2:
            return
        narrowest = min(each.itemsize for node in self.match.nodes for each in tensors_in(value_of(node)))
        for node in self.nodes():
            call, value = call_of(node), value_of(node)
            adds = call and call.op in ("add", "sub") and isinstance(value, Tensor)
            if adds and value.itemsize < narrowest:
                raise Miss(f"the replacement would add in {value.dtype}, which is narrower than the pattern")


class _Position(int):
    """Where a tensor or a dynamic size goes among a rule's arguments."""

    def __repr__(self) -> str:
        return f"${int(self)}"


def _detach(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) and value.requires_grad else value


def _fills_storage(x: Tensor) -> bool:
    held, needed = x.untyped_storage().nbytes(), math.prod(x.shape) * x.itemsize
    return compat.is_dense(x) and known_equal([held], [needed])
