"""Whose memory a tensor has, and the ways to get at real tensors. It imports nothing slow."""

from __future__ import annotations

import torch
from torch.utils._python_dispatch import _disable_current_modes as real_tensors
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["real_tensors", "tree_leaves", "tree_map_only"]

storage_of = torch._C._storage_id  # type: ignore[attr-defined]
shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]
address_of = torch._C.TensorBase.data_ptr


def view_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that autograd knows it as a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base
