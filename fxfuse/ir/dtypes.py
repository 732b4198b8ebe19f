"""The dtypes that kernels can hold, the commonest of each kind first."""

import torch

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (torch.float32, *HALVES, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
WIDE_FLOATS = (torch.float32, torch.float64)
NUMBERS = (*FLOATS, *INTEGERS)
BITS = (*INTEGERS, torch.bool)
DTYPES = (*NUMBERS, torch.bool)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)  # held as bytes, and only moved or converted
STORABLE = (*DTYPES, *FLOAT8)


def opmath(dtype: torch.dtype) -> torch.dtype:
    """The dtype that eager computes in."""
    return torch.float32 if dtype in HALVES else dtype
