"""Gives traced results eager's strides, where fake kernels work them out by other rules.

They differ most in dimensions of size 1. Those affect no address, but later ops order their results by them.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat.aot import memory_format_of
from fxfuse._compat.aten import is_aten, is_mutable, is_random, name_of
from fxfuse._compat.rewriting import is_plain
from fxfuse._compat.storage import real_tensors, tree_map_only
from fxfuse._compat.symbolic import Symbolic
from fxfuse.ir.sizes import span
from fxfuse.ir.steps import leaves
from fxfuse.ir.symbolic import traced_value

aten = torch.ops.aten
_RESHAPES = aten.view.default, aten._unsafe_view.default
# For an image with few channels on CUDA, their fake kernels give the layout of a temporary in the real ones.
_KEEP_FORMAT = {
    aten.upsample_nearest2d.default, aten._upsample_nearest_exact2d.default, aten.upsample_bilinear2d.default,
    aten.upsample_trilinear3d.default,
}  # fmt: skip
# Besides elementwise ops, these lay out their results by their operands' strides, alike on every device.
_FOLLOW_OPERANDS = {
    "empty_like", "zeros_like", "ones_like", "full_like", "floor_divide", "masked_fill", "flip", "sort",
    "tril", "triu", "index", "index_put",
}  # fmt: skip
LEAST_SIZE = 4  # of a shrunken dimension: it leaves room for the strides of windows that overlap


@dataclass(frozen=True)
class _Layout:
    dtype: torch.dtype
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


def with_eager_strides(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    if op in _RESHAPES:
        return _reshaped(args[0], result)
    if op in _KEEP_FORMAT:
        return result.contiguous(memory_format=memory_format_of(args[0]))
    if not _follows_operands(op):
        return result
    if not name_of(op).startswith("_foreach_"):
        return _as_in_miniature(op, args, kwargs, result)
    at_position = lambda at: tuple([each[at]] if isinstance(each, list | tuple) else each for each in args)
    return [_as_in_miniature(op, at_position(at), kwargs, each) for at, each in enumerate(result)]


@functools.cache
def _follows_operands(op: Any) -> bool:
    if not is_aten(op) or is_mutable(op) or is_random(op):
        return False
    name = name_of(op)
    return torch.Tag.pointwise in op.tags or name in _FOLLOW_OPERANDS or name.startswith("_foreach_")


def _reshaped(base: Tensor, view: Tensor) -> Tensor:
    """ATen's `computeStride` puts a dimension of size 1 just outside the one that follows it."""
    if not (_is_known(base) and _is_known(view) and 1 in _hints(view.shape)):
        return view
    strides, outside = list(view.stride()), base.stride(-1) if base.ndim else 1
    for dim in reversed(range(view.ndim)):
        if isinstance(size := view.shape[dim], int) and size == 1:
            strides[dim] = outside
        outside = strides[dim] * size
    return view if _hints(strides) == _hints(view.stride()) else view.as_strided(view.shape, strides)


def _as_in_miniature(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    """Eager itself is asked, on small operands whose sizes and strides compare as the real ones do."""
    operands = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    if not all(map(_is_known, [*operands, *leaves([result])])) or all(map(is_row_major, operands)):
        return result
    sizes = sorted({size for x in operands for size in _hints(x.shape)})
    shrunken = {size: min(size, LEAST_SIZE + rank) for rank, size in enumerate(sizes)}
    strides: dict[int, Any] = {}  # the real one for each of the miniatures'

    def miniature(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return 1 if isinstance(x, Symbolic) else torch.device("cpu") if isinstance(x, torch.device) else x
        layout = _shrink(x, shrunken)
        strides.update(zip(layout.strides, x.stride()))
        return layout

    small_args, small_kwargs = fx.node.map_aggregate((args, tuple(kwargs.items())), miniature)
    found = iter(_eager_layouts(op, small_args, small_kwargs))
    return tree_map_only(Tensor, lambda x: _enlarged(x, next(found, None), strides), result)


def _shrink(x: Tensor, shrunken: dict[int, int]) -> _Layout:
    """Its strides keep their order and their ties, and it has gaps where the tensor has."""
    sizes, strides = _hints(x.shape), _hints(x.stride())
    small, small_ends = {0: 0}, {1: 1}  # strides, and where the dimensions so far end
    for stride, size in sorted(zip(strides, sizes)):
        if stride not in small:
            passed = [small_end for end, small_end in small_ends.items() if end < stride]
            small[stride] = small_ends.get(stride) or max([*small.values(), *passed]) + 1
        if stride:
            small_ends.setdefault(stride * size, small[stride] * shrunken[size])
    return _Layout(x.dtype, tuple(map(shrunken.__getitem__, sizes)), tuple(map(small.__getitem__, strides)))


@functools.lru_cache(1024)
def _eager_layouts(op: Any, args: tuple[Any, ...], kwargs: tuple[Any, ...]) -> list[_Layout]:
    fill = 0 if name_of(op).startswith("index") else 1  # a valid index, or a valid divisor

    def tensor(x: Any) -> Any:
        if not isinstance(x, _Layout):
            return x
        memory = torch.full((span(x.sizes, x.strides),), fill, dtype=x.dtype, device="cpu")
        return memory.as_strided(x.sizes, x.strides)

    with real_tensors(), torch.no_grad():
        try:
            args, kwargs = fx.node.map_aggregate((args, kwargs), tensor)
            results = leaves([op(*args, **dict(kwargs))])
        except (RuntimeError, TypeError, IndexError):  # the CPU lacks it for this dtype
            return []
    return [_Layout(x.dtype, tuple(x.shape), x.stride()) for x in results]


def _enlarged(x: Tensor, small: _Layout | None, operand_strides: dict[int, Any]) -> Tensor:
    """`x`, laid out as a dense miniature of it is."""
    if small is None or [size == 1 for size in small.sizes] != [size == 1 for size in _hints(x.shape)]:
        return x
    strides = {0: 0, 1: 1}
    for dim in sorted(range(x.ndim), key=small.strides.__getitem__):
        if small.sizes[dim] > 1:
            if not small.strides[dim] or small.strides[dim] != max(strides):
                return x
            strides[small.strides[dim] * small.sizes[dim]] = strides[small.strides[dim]] * x.shape[dim]
    strides = operand_strides | strides  # a dimension of size 1 may keep an operand's
    wanted = [strides.get(stride, own) for stride, own in zip(small.strides, x.stride())]
    return x if _hints(wanted) == _hints(x.stride()) else x.new_empty_strided(x.shape, wanted)


def is_row_major(x: Tensor) -> bool:
    """Contiguous, and in its dimensions of size 1 too."""
    sizes = _hints(x.shape)
    return None not in sizes and _hints(x.stride()) == [math.prod(sizes[dim + 1 :]) for dim in range(x.ndim)]


def _is_known(x: Any) -> bool:
    """Whether it is a plain tensor with elements, whose layout doesn't depend on data."""
    return isinstance(x, Tensor) and is_plain(x) and all(_hints(x.shape)) and None not in _hints(x.stride())


def _hints(numbers: Sequence[Any]) -> list[Any]:
    return list(map(traced_value, numbers))
