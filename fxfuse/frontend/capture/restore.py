"""Puts back the ops that Dynamo takes apart. Eager rounds them once; the parts round each time.

Dynamo leaves no mark on the parts, and a user may have written the same calls. So where a graph has calls
that could be such parts, the frame is traced again with those ops kept whole. So is one in which
Dynamo made a tensor on the wrong device.
"""

import operator
from typing import Any

import torch
from torch import fx

from fxfuse._compat.aten import is_fma
from fxfuse._compat.frames import ENDS_PARTS_WITH_FMA, ignored_default_device, retrace_with
from fxfuse.frontend.capture.tensor_scalars import FORMS
from fxfuse.frontend.nodes import graph_modules, is_tensor, value_of

_COMBINED = {torch.mul: "addcmul_", torch.div: "addcdiv_"}


def restore_ops(gm: fx.GraphModule) -> None:
    for module in graph_modules(gm):
        _restore_from_fma(module)
        if any(_may_end_parts(node) or ignored_default_device(node) for node in module.graph.nodes):
            retrace_with(FORMS)


def _restore_from_fma(gm: fx.GraphModule) -> None:
    """No user writes `x.copy_(fma(a * b, number, x))`, so the commonest parts need no second trace."""
    copies = (node for node in gm.graph.nodes if node.target == "copy_")
    ends = [node for node in copies if _scales_by_number(_operand(node, 1))]
    for node in ends:
        self, fma = node.args
        inner, number, _ = fma.args
        node.target, node.args, node.kwargs = _COMBINED[inner.target], (self, *inner.args), {"value": number}
        gm.graph.erase_node(fma)
        gm.graph.erase_node(inner)
    if ends:
        gm.recompile()


def _scales_by_number(node: Any) -> bool:
    if not (isinstance(node, fx.Node) and is_fma(node.target)) or is_tensor(node.args[1]):
        return False
    return any(_calls(node.args[0], target) for target in _COMBINED)


def _may_end_parts(node: fx.Node) -> bool:
    first, second = _operand(node, 0), _operand(node, 1)
    if node.target == "add_" and not ENDS_PARTS_WITH_FMA:  # add_, addcdiv_ and addcmul_
        return _calls(second, torch.mul) or _calls(second, operator.mul, operator.mul)
    if node.target is torch._foreach_add_ and not ENDS_PARTS_WITH_FMA:  # _foreach_lerp_
        return _calls(second, operator.getitem, torch._foreach_mul, operator.getitem, torch._foreach_sub)
    if node.target is torch._foreach_addcmul_:  # _foreach_lerp_
        return _calls(_operand(node, 2), operator.getitem, torch._foreach_sub)
    if node.target is torch.add:  # addcdiv
        return _calls(second, torch.mul, torch.div)
    if node.target is torch._foreach_pow:
        return is_tensor(first) and value_of(first).ndim == 0 and is_tensor(second)
    if node.target == "fill_":  # full, whose dtype follows the value's
        return _calls(first, torch.empty) and is_tensor(second) and not value_of(second).is_floating_point()
    return is_fma(node.target)


def _operand(node: fx.Node, position: int) -> Any:
    """Of a list, the first."""
    found = node.args[position] if position < len(node.args) else None
    return found[0] if isinstance(found, list | tuple) and found else found


def _calls(node: Any, *targets: Any) -> bool:
    """Whether it calls the first of these, on the result of the second, and so on."""
    for target in targets:
        if not (isinstance(node, fx.Node) and node.target is target):
            return False
        node = _operand(node, 0)
    return True
