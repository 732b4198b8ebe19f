"""Gives a tensor from outside the layout that the program was made for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fxfuse._compat.bindings import is_zero_tensor, view


def conform(
    tensor: Tensor, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, aligned: bool
) -> Tensor:
    """The tensor in the layout that tracing predicted, which kernels and views were made for."""
    if tensor.shape != sizes:
        raise RuntimeError(
            f"an op gave a tensor of shape {tuple(tensor.shape)}, but its fake kernel gave {tuple(sizes)}"
        )
    laid_out = all(size == 1 or own == stride for size, own, stride in zip(sizes, tensor.stride(), strides))
    plain = tensor.dtype is dtype and not tensor.is_neg() and not tensor.is_conj()
    plain = plain and not is_zero_tensor(tensor)
    if not tensor.numel() or (laid_out and plain and not (aligned and tensor.data_ptr() & 15)):
        return tensor
    result = torch.empty_strided(sizes, strides, dtype=dtype, device=tensor.device)
    distinct = tuple(size if stride else 1 for size, stride in zip(sizes, strides))
    view(result, distinct, tuple(strides), 0).copy_(tensor[tuple(map(slice, distinct))])
    return result
