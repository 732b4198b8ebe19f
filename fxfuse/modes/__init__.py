"""Tensor operations on named axes. See docs/modes.md."""

from fxfuse.frontend.contraction.operation import Descriptor
from fxfuse.modes.functions import (
    cache_clear,
    cache_info,
    contract,
    elementwise_binary,
    elementwise_trinary,
    permute,
    reduce,
)
from fxfuse.modes.plan import Plan

__all__ = [
    "Descriptor",
    "Plan",
    "cache_clear",
    "cache_info",
    "contract",
    "elementwise_binary",
    "elementwise_trinary",
    "permute",
    "reduce",
]
