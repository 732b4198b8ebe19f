"""Calls that run code of the user's."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.triton_kernel_wrap import get_mutated_tensors
from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation as TRITON_LAUNCH
from torch._library.custom_ops import OPDEFS
from torch._ops import HigherOrderOperator, OpOverload

from fxfuse._compat.aten import is_aten
from fxfuse._compat.rewriting import registered_name

__all__ = ["TRITON_LAUNCH"]
# fmt: off
_KNOWN = {
    "aten", "prims", "fxfuse", "inductor", "profiler", "streams", "quantized", "fsdp", "_dtensor", "c10d",
    "c10d_functional", "_c10d_functional", "_c10d_functional_autograd",
}
# fmt: on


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


@contextlib.contextmanager
def never_dead(targets: Iterable[Any]) -> Iterator[None]:
    """Inside, FX keeps the calls of these ops whose results are unused."""
    packets = [
        operator.attrgetter(str(registered_name(each)).replace("::", "."))(torch.ops) for each in targets
    ]
    effectful = fx.node._side_effectful_functions
    added = {getattr(packet, name) for packet in packets for name in packet.overloads()} - effectful
    effectful.update(added)
    try:
        yield
    finally:
        effectful.difference_update(added)
