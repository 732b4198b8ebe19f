"""Dropout on eager's random stream, in forms whose mask doesn't wait for the tensor that it is applied to."""

from typing import Any

import torch
from torch import Tensor

from fxfuse.frontend.decompositions.table import wide
from fxfuse.ir.philox import WORDS
from fxfuse.ir.sizes import known_factor
from fxfuse.ir.symbolic import slowest_first, to_size
from fxfuse.lower.barrier import BARRIER
from fxfuse.lower.dropout import PHILOX_KEY, PHILOX_MASK, threshold_and_scale
from fxfuse.lower.table import need

aten = torch.ops.aten


def compact_bernoulli(x: Tensor, p: float = 0.5, **options: Any) -> Tensor:
    """The CPU's dropout, and any device's in place. Eager draws the same for booleans, in a byte each."""
    need(x.is_cpu or x.dtype != torch.float64, "CUDA draws more bits for float64")
    only_sizes = torch.empty((), dtype=torch.bool, device=x.device).expand(x.shape)
    return aten.bernoulli.p(only_sizes, p, **options)


def cuda_dropout(width: int, threads: int, x: Tensor, p: float, train: bool | None) -> Any:
    """For a call in which each of eager's threads would take `width` elements at a time."""
    below, scale = threshold_and_scale(p)
    key = PHILOX_KEY(x.numel(), threads, device=x.device)
    kept = PHILOX_MASK(key, x.shape, x.stride(), width, threads, below)
    row = next((to_size(x.size(dim)) for dim in slowest_first(x)[::-1] if to_size(x.size(dim)) != 1), 1)
    if known_factor(row) % WORDS:  # a kernel that goes by rows would run Philox for each element
        kept = BARRIER(kept)
    return wide(x) * kept * scale, kept
