"""Calls that run code of the user's."""

from __future__ import annotations

from typing import Any

from torch._higher_order_ops.triton_kernel_wrap import triton_kernel_wrapper_mutation as TRITON_LAUNCH
from torch._ops import HigherOrderOperator, OpOverload

from fxfuse._compat.aten import is_aten

__all__ = ["TRITON_LAUNCH"]


def is_custom(op: Any) -> bool:
    """Whether it may keep the tensors that it takes or gives, and touch them again in a later call."""
    if isinstance(op, OpOverload):
        return not is_aten(op) and op.namespace != "fxfuse"
    return isinstance(op, HigherOrderOperator)
