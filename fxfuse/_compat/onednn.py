"""The CPU's matmul and convolution on weights that oneDNN has laid out beforehand."""

import torch

_ops = torch.ops.mkldnn
NO_EPILOGUE = "none", (), ""  # the last arguments of `linear` and `convolution`


def packs(dtype: torch.dtype) -> bool:
    """Only on x86, as nothing else has been timed."""
    library = torch.backends.mkldnn
    if not (library.is_available() and library.enabled and "AVX" in torch.backends.cpu.get_cpu_capability()):
        return False
    return dtype is torch.float32 or (dtype is torch.bfloat16 and _ops._is_mkldnn_bf16_supported())


# A build without oneDNN lacks these, so they are looked up on use.
pack_linear = lambda: _ops._reorder_linear_weight.default
linear = lambda: _ops._linear_pointwise.default
pack_convolution = lambda: _ops._reorder_convolution_weight.default
convolution = lambda: _ops._convolution_pointwise.default
