"""Calls that run code of the user's."""

from typing import Any

from torch import fx
from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors, triton_kernel_wrapper_mutation
from torch._library.custom_ops import OPDEFS
from torch._ops import HigherOrderOperator, OpOverload

from fxfuse._compat.aten import is_aten, name_of
from fxfuse._compat.rewriting import registered_name

TRITON_LAUNCH = triton_kernel_wrapper_mutation
_KNOWN = {
    "aten", "prims", "fxfuse", "inductor", "profiler", "streams", "quantized", "fsdp", "_dtensor", "c10d",
    "c10d_functional", "_c10d_functional", "_c10d_functional_autograd",
}  # fmt: skip


def is_custom(op: Any) -> bool:
    """Whether it may keep the tensors that it takes or gives, and touch them again in a later call."""
    if isinstance(op, OpOverload):
        return not is_aten(op) and (op.namespace != "fxfuse" or op.name() == "fxfuse::fence")
    return isinstance(op, HigherOrderOperator)


def is_users(target: Any) -> bool:
    """Whether it is a registered op from outside torch and fxfuse."""
    name = registered_name(target)
    return name is not None and name.partition("::")[0] not in _KNOWN


def may_return_operand(target: Any) -> bool:
    """`torch.library.custom_op` raises if it does. Nothing checks an op that was registered otherwise."""
    return registered_name(target) not in OPDEFS


def written_by_kernel(launch: fx.Node) -> list[fx.Node]:
    """The operands that a user's Triton kernel stores to, or all if torch can't tell."""
    named: dict[str, Any] = dict(launch.kwargs)
    traced: Any = fx.map_arg(named, lambda each: each.meta["example_value"])
    names = get_mutated_tensors(
        named["kernel_idx"],
        named["constant_args_idx"],
        dict(traced["kwargs"]),
        traced["tma_descriptor_metadata"],
    )
    return [named["kwargs"][name] for name in names]


def called_op(node: fx.Node) -> str | None:
    """The name of the op that it calls. Tracing wraps the call of one that writes to an operand."""
    is_wrapped = name_of(node.target).startswith("auto_functionalized")
    return registered_name(node.args[0] if is_wrapped else node.target)
