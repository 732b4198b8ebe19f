"""A say in the results that fake tensors give while a graph is traced.

All of it happens above torch's cache of fake results, which the whole process shares.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._prims_common import suggest_memory_format
from torch._subclasses.fake_tensor import FakeTensorMode

from fxfuse._compat.patching import wrapping

aten = torch.ops.aten
# Takes an op, its arguments and keywords, and its fake result, and gives the result to use.
Correction = Callable[[Any, tuple[Any, ...], dict[str, Any], Any], Any]


def correcting(
    correct: Correction, kernels: Mapping[Any, Callable[..., Any]] = {}
) -> AbstractContextManager[None]:
    """`kernels` replace torch's. `correct` sees the traced calls, and not those that fake kernels make."""
    inside = False

    def dispatch(original: Any, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        nonlocal inside
        kwargs = kwargs or {}
        was_inside, inside = inside, True
        try:
            if op in kernels:
                with mode:
                    result = kernels[op](*args, **kwargs)
            else:
                result = original(mode, op, types, args, kwargs)
            return result if was_inside else correct(op, args, kwargs, result)
        finally:
            inside = was_inside

    return wrapping(FakeTensorMode, "dispatch", dispatch)


def laid_out_as_by_cudnn() -> AbstractContextManager[None]:
    """cuDNN keeps channels last if either operand has them so. Meta tensors always lose that."""

    def correct(op: Any, args: tuple[Any, ...], _: Any, result: Any) -> Any:
        if op is aten.convolution_backward.default:
            return *(laid_out(each, *args[1:3]) for each in result[:2]), result[2]
        return laid_out(result, *args[:2]) if op is aten.convolution.default else result

    def laid_out(result: Any, x: torch.Tensor, weight: torch.Tensor) -> Any:
        formats = {suggest_memory_format(x), suggest_memory_format(weight)} - {torch.contiguous_format}
        if result is None or not formats or x.fake_device.type != "meta" or x.dtype == torch.float64:  # type: ignore[attr-defined]
            return result
        return result.to(memory_format=formats.pop())

    return correcting(correct)
