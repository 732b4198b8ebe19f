"""The CPU's matmul and convolution on weights that oneDNN has laid out beforehand."""

from typing import Any

import torch
from torch import Tensor

_ops = torch.ops.mkldnn
NO_EPILOGUE = "none", (), ""  # the last arguments of `linear` and `convolution`


def packs(dtype: torch.dtype) -> bool:
    """Only on x86, as nothing else has been timed."""
    library = torch.backends.mkldnn
    if not (library.is_available() and library.enabled and "AVX" in torch.backends.cpu.get_cpu_capability()):
        return False
    return dtype is torch.float32 or (dtype is torch.bfloat16 and _ops._is_mkldnn_bf16_supported())


def convolves_channels_last(x: Tensor, weight: Tensor, *form: Any) -> bool:
    """Whether eager's convolution is oneDNN's with channels last. `form` is its arguments after the bias."""
    library = torch._C._select_conv_backend(x, weight, None, *form)  # type: ignore[attr-defined]
    layout = torch._C._conv_determine_backend_memory_format(x, weight, library)
    return library == torch._C._ConvBackend.Mkldnn and layout == torch.channels_last  # type: ignore[attr-defined]


# A build without oneDNN lacks these, so they are looked up on use.
pack_linear = lambda: _ops._reorder_linear_weight.default
linear = lambda: _ops._linear_pointwise.default
pack_convolution = lambda: _ops._reorder_convolution_weight.default
convolution = lambda: _ops._convolution_pointwise.default
