"""The layout of a convolution's results, for plans made on meta tensors."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch._prims_common import suggest_memory_format


def laid_out_as_by_cudnn() -> AbstractContextManager[Any]:
    """cuDNN keeps channels last if either operand has them so. Meta tensors always lose that."""
    usual = torch._C._conv_determine_backend_memory_format

    def memory_format(x: torch.Tensor, weight: torch.Tensor, backend: Any) -> torch.memory_format:
        if not x.is_meta or x.dtype == torch.float64:
            return usual(x, weight, backend)
        formats = (suggest_memory_format(each) for each in (x, weight))
        return next((each for each in formats if each != torch.contiguous_format), torch.contiguous_format)

    return mock.patch.object(torch._C, "_conv_determine_backend_memory_format", memory_format)
