"""Clean-up that needs the whole graph."""

from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat.rewriting import overloads
from fxfuse.frontend.nodes import run_node, tensors_in, value_of
from fxfuse.frontend.rewrite.facts import Facts, Kind
from fxfuse.frontend.rewrite.passes import BuiltinPass
from fxfuse.ir.dtypes import FLOATS, HALVES, NUMBERS


def _is_plain_op(facts: Facts, node: fx.Node) -> bool:
    """A custom op's schema may not tell all that it does."""
    return facts.info[node].kind is Kind.PURE and "::" not in facts.op(node)


class DeadCode(BuiltinPass):
    name = "dead_code"

    def edit(self, facts: Facts) -> bool:
        changed = False
        for node in reversed(facts.graph.nodes):
            if not node.users and _is_plain_op(facts, node):
                facts.erase(node)
                changed = True
        return changed


class CommonSubexpressions(BuiltinPass):
    """Values with a gradient are left alone: f'(x) * (a + b) is not f'(x) * a + f'(x) * b, bit for bit."""

    name = "common_subexpression"

    def edit(self, facts: Facts) -> bool:
        changed = False
        twin: dict[fx.Node, fx.Node] = {}  # nodes that are left in place, although an earlier one is equal
        # Most nodes are alone with their op and inputs, and their other arguments need never be read.
        alone: dict[Any, fx.Node] = {}
        groups: dict[Any, dict[str | None, fx.Node]] = {}
        for node in facts.graph.nodes:
            if not _is_plain_op(facts, node):
                continue
            key = (facts.op(node), facts.info[node].region, *(twin.get(x, x) for x in node.all_input_nodes))
            if (first := alone.setdefault(key, node)) is node:
                continue
            if key not in groups:
                groups[key] = {_arguments(facts, first, twin): first}
            arguments = _arguments(facts, node, twin)
            if arguments is None or (earlier := groups[key].setdefault(arguments, node)) is node:
                continue
            if facts.custom_calls_between(earlier, node):  # which may have changed their operands
                groups[key][arguments] = node
            elif _can_merge(facts, node, earlier):
                facts.replace(node, earlier)
                facts.erase(node)
                changed = True
            else:
                twin[node] = earlier
        return changed


def _arguments(facts: Facts, node: fx.Node, twin: dict[fx.Node, fx.Node]) -> str | None:
    """As text, which tells 1 from 1.0 and 0.0 from -0.0. None if an equal call may give another value."""
    op = facts.op(node)
    if (
        "empty" in op
        or not (op == "getitem" or overloads(op))
        or any(each.requires_grad for each in tensors_in(value_of(node)))
        or any(x.stale or x.written_after(node) for x in facts.storages(node))
        or any(x.stale for each in node.all_input_nodes for x in facts.storages(each))
    ):
        return None
    form = facts.forms(node)[0]
    return repr(fx.map_arg([(name, form[name]) for name in sorted(form, key=str)], lambda x: twin.get(x, x)))


def _can_merge(facts: Facts, node: fx.Node, earlier: fx.Node) -> bool:
    """Merging views would save nothing, and two results must not come to share their storage."""
    if not isinstance(value_of(node), Tensor):
        return False
    (storage,), (other,) = facts.storages(node), facts.storages(earlier)
    if storage.lent or other.lent:
        return False
    view = any(storage in facts.storages(each) for each in node.all_input_nodes)
    return not view and not (storage.escapes and other.escapes)


_FILLS = {
    f"{prefix}{name}{suffix}": value
    for name, value in (("zeros", 0), ("ones", 1), ("full", None))
    for prefix, suffix in (("", ""), ("new_", ""), ("", "_like"))
}


class ConstantFolding(BuiltinPass):
    """Arithmetic on tensors that hold one value throughout, such as `torch.ones(n) * 2`."""

    name = "constant_folding"

    def edit(self, facts: Facts) -> bool:
        changed = False
        known: dict[fx.Node, Tensor] = {}  # one element of each such tensor
        pending = sorted(node for op in _FILLS for node in facts.by_op.get(op, ()))
        for node in pending:
            if node not in facts.info or (element := _element(facts, node)) is None:
                continue
            known[node] = element
            for user in list(node.users):
                if _folds(facts, user, node, known):
                    pending.append(_fill(facts, user, node, run_node(user, known.__getitem__).item()))
                    changed = True
        return changed


def _element(facts: Facts, fill: fx.Node) -> Tensor | None:
    tensor, number = value_of(fill), _FILLS[facts.op(fill)]
    number = facts.forms(fill)[0].get("fill_value") if number is None else number
    usable = facts.info[fill].kind is Kind.PURE and tensor.dtype in NUMBERS and not tensor.requires_grad
    if not usable or facts.storage(tensor).last_write or not isinstance(number, int | float):
        return None
    try:
        return torch.full([1] * tensor.dim(), number, dtype=tensor.dtype, device="cpu")
    except RuntimeError:  # the value overflows, which is for the program to report
        return None


def _folds(facts: Facts, node: fx.Node, fill: fx.Node, known: dict[fx.Node, Tensor]) -> bool:
    """Only what CPU and CUDA round alike: no division, FMA, half-precision scalar or cast to an integer."""
    op, result, source = facts.op(node), value_of(node), value_of(fill)
    if op not in ("add", "sub", "mul", "neg", "to") or facts.info[node].kind is not Kind.PURE:
        return False
    form = facts.forms(node)[0]
    if op == "to":
        alike = result.dtype in FLOATS and result.dtype != source.dtype and "device" not in form
    else:
        alike = result.dtype in NUMBERS and result.dtype not in HALVES and form.get("alpha", 1) == 1
    layout = lambda x: str((x.device, x.shape, x.stride()))  # comparing dynamic sizes would add a guard
    return alike and layout(result) == layout(source) and all(each in known for each in node.all_input_nodes)


def _fill(facts: Facts, old: fx.Node, like: fx.Node, number: float) -> fx.Node:
    with facts.graph.inserting_before(old):
        new = facts.graph.call_function(torch.full_like, (like, number), {"dtype": value_of(old).dtype})
    new.meta = dict(old.meta)
    facts.adopt([new], facts.info[old].region)
    facts.replace(old, new)
    facts.erase(old)
    return new


PASSES = [DeadCode(), ConstantFolding(), CommonSubexpressions()]
