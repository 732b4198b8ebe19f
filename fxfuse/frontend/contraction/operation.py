"""What is asked for, and whether it makes sense. Dynamo traces this code, perhaps with symbolic sizes."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse._compat.modes import hint

Mode = int | str
Modes = str | Sequence[Mode]
LARGEST = 2**63 - 1  # dynamic sizes are held against this by their hints, which adds no guard
OPS = ("add", "mul", "min", "max")
_ALIASES = {"sum": "add", "prod": "mul"}


class Descriptor(NamedTuple):
    """A tensor without its data."""

    shape: Sequence[int]
    strides: Sequence[int] | None = None  # in elements; None is packed row-major
    dtype: torch.dtype = torch.float32
    modes: Modes | None = None  # None numbers the dimensions from 0
    device: torch.device | str | None = None  # None is torch's default device
    requires_grad: bool = False  # compile its gradient with the plan, and not on first need

    @staticmethod
    def of(tensor: Tensor, modes: Modes | None = None) -> Descriptor:
        check_tensor("tensor", tensor)
        shape, strides = tuple(tensor.shape), tensor.stride()
        return Descriptor(shape, strides, tensor.dtype, modes, tensor.device, tensor.requires_grad)


class NamedOperand(NamedTuple):
    """A descriptor that has been checked, and the name of its argument."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    modes: tuple[Mode, ...]


class Request(NamedTuple):
    """A call's arguments other than its tensors and scale factors, as they were given."""

    kind: str  # "contract", "reduce", "permute" or "elementwise"
    out: Any
    ops: tuple[str, ...]
    compute_dtype: torch.dtype | None
    out_dtype: torch.dtype | None

    def names(self) -> str:
        return {"contract": "abc", "elementwise": "abc", "reduce": "xc", "permute": "x"}[self.kind]


class Operation(NamedTuple):
    kind: str
    operands: tuple[NamedOperand, ...]
    addend: NamedOperand | None
    out: tuple[Mode, ...]
    ops: tuple[str, ...]
    extents: dict[Mode, int]
    compute_dtype: torch.dtype
    out_dtype: torch.dtype
    device: torch.device

    def inputs(self) -> tuple[NamedOperand, ...]:
        return self.operands if self.addend is None else (*self.operands, self.addend)

    def terms(self) -> int:
        """How many scale factors it takes. A contraction's two operands share one."""
        return len(self.inputs()) - (1 if self.kind == "contract" else 0)


def validate(request: Request, descriptors: Sequence[Descriptor], device: torch.device) -> Operation:
    kind, names = request.kind, request.names()
    adds = kind in ("contract", "reduce") and len(descriptors) == len(names)
    given = [each.modes for each in descriptors]
    if kind == "permute":
        given, out = [None], _axes(request.out, len(descriptors[0].shape))
    else:
        out = _modes("the output", request.out)
    if adds and given[-1] is None:
        given[-1] = out
    inputs = [_operand(name, each, modes) for name, each, modes in zip(names, descriptors, given)]
    operands = inputs[:-1] if adds else inputs
    extents = _extents(inputs)
    for mode in out:
        if out.count(mode) > 1:
            raise ValueError(f"the output repeats mode {mode!r}")
        if not any(mode in each.modes for each in operands):
            listed = ", ".join([f"{each.name} has {each.modes}" for each in operands])
            raise ValueError(f"the output's mode {mode!r} is in no operand: {listed}")
    for each in inputs if kind == "elementwise" else inputs[len(operands) :]:
        for mode in each.modes:
            if mode not in out:
                raise ValueError(f"mode {mode!r} of operand {each.name} is not in the output {out}")
    compute_dtype, out_dtype = _dtypes(request, inputs)
    _check_size("the output", out, [extents[mode] for mode in out], out_dtype)
    _check_size("the whole operation", tuple(extents), list(extents.values()), torch.bool)
    ops = tuple([_op(op, compute_dtype) for op in request.ops])
    addend = inputs[-1] if adds else None
    return Operation(kind, tuple(operands), addend, out, ops, extents, compute_dtype, out_dtype, device)


def validate_call(request: Request, tensors: Sequence[Tensor], modes: Sequence[Any]) -> Operation:
    for name, x in zip(request.names(), tensors):
        check_tensor(name, x)
    device = common_device(request.names(), [x.device for x in tensors])
    return validate(request, [Descriptor.of(x, own) for x, own in zip(tensors, modes)], device)


def check_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"operand {name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError(f"operand {name} is sparse, nested or quantized: only strided tensors have modes")


def common_device(names: str, devices: Sequence[torch.device]) -> torch.device:
    for name, device in zip(names, devices):
        if device != devices[0]:
            raise ValueError(f"operand {name} is on {device}, but operand {names[0]} is on {devices[0]}")
    return devices[0]


def packed_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * max(size, 1))
    return tuple(strides[::-1][: len(shape)])


def category(dtype: torch.dtype) -> int:
    """Bool, integer, real, complex: each can hold the one before."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1


def widened(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def _is_integer(x: Any) -> bool:
    return isinstance(x, (int, torch.SymInt)) or (hasattr(x, "__index__") and not isinstance(x, Tensor))


def _modes(owner: str, modes: Any) -> tuple[Mode, ...]:
    if not isinstance(modes, (str, tuple, list, range)):
        raise ValueError(f"the modes of {owner} must be a string or a sequence, not {type(modes).__name__}")
    for mode in modes:
        if isinstance(modes, str) and not str(mode).isalpha():
            raise ValueError(f"mode {mode!r} of {owner} is not a letter; give names as a tuple of strings")
        if not (isinstance(mode, str) or _is_integer(mode)):
            raise ValueError(f"mode {mode!r} of {owner} is neither a name nor an integer")
    return tuple([mode if isinstance(mode, str) else operator.index(mode) for mode in modes])


def _axes(axes: Any, rank: int) -> tuple[Mode, ...]:
    found: list[Mode] = []
    for axis in _modes("the output", axes):
        if isinstance(axis, str) or not -rank <= axis < rank:
            raise ValueError(
                f"axes {axes} are not a permutation: operand x of rank {rank} has no axis {axis!r}"
            )
        if axis % rank in found:
            raise ValueError(
                f"axes {axes} are not a permutation: they repeat axis {axis % rank} of operand x"
            )
        found.append(axis % rank)
    for axis in range(rank):
        if axis not in found:
            raise ValueError(f"axes {axes} are not a permutation: they leave out axis {axis} of operand x")
    return tuple(found)


def _operand(name: str, given: Descriptor, modes: Any) -> NamedOperand:
    owner, shape = f"operand {name}", tuple(given.shape)
    modes = _modes(owner, range(len(shape)) if modes is None else modes)
    if len(modes) != len(shape):
        raise ValueError(f"{owner} has rank {len(shape)} (shape {shape}), but {len(modes)} modes {modes}")
    if not isinstance(given.dtype, torch.dtype):
        raise ValueError(f"the dtype of {owner} must be a torch.dtype, not {given.dtype!r}")
    shape = _counts(owner, "extent", modes, shape)
    _check_size(owner, modes, shape, given.dtype)
    strides = packed_strides(shape) if given.strides is None else given.strides
    strides = _counts(owner, "stride", modes, strides)
    span = 1
    for mode, size, stride in zip(modes, shape, strides):
        span = span + (hint(size) - 1) * hint(stride)
        if span * given.dtype.itemsize > LARGEST or hint(stride) > LARGEST:
            raise ValueError(f"{owner} overflows 64-bit sizes at mode {mode!r}, whose stride is {stride}")
    return NamedOperand(name, shape, strides, given.dtype, modes)


def _counts(owner: str, what: str, modes: tuple[Mode, ...], numbers: Sequence[Any]) -> tuple[Any, ...]:
    if len(numbers) != len(modes):
        raise ValueError(f"{owner} has {len(numbers)} {what}s for its {len(modes)} modes {modes}")
    for mode, n in zip(modes, numbers):
        if not _is_integer(n) or n < 0:
            raise ValueError(f"mode {mode!r} of {owner} has {what} {n!r}, which is not an integer from 0")
    return tuple([n if isinstance(n, (int, torch.SymInt)) else int(n) for n in numbers])


def _check_size(owner: str, modes: Sequence[Mode], shape: Sequence[int], dtype: torch.dtype) -> None:
    total = dtype.itemsize
    for mode, size in zip(modes, shape):
        total = total * max(hint(size), 1)  # an empty tensor's strides must fit too
        if total > LARGEST:
            raise ValueError(f"{owner} overflows 64-bit sizes at mode {mode!r}, whose extent is {size}")


def _extents(operands: Sequence[NamedOperand]) -> dict[Mode, int]:
    extents: dict[Mode, int] = {}
    owners: dict[Mode, str] = {}
    for each in operands:
        for mode, size in zip(each.modes, each.shape):
            if mode not in extents:
                extents[mode], owners[mode] = size, each.name
            elif size != extents[mode]:
                raise ValueError(
                    f"mode {mode!r} has extent {size} in operand {each.name},"
                    f" but {extents[mode]} in operand {owners[mode]}"
                )
    return extents


def _promoted(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    result = dtypes[0]
    for dtype in dtypes:
        result = result if dtype == result else torch.promote_types(result, dtype)
    return result


def _result_type(operands: Sequence[NamedOperand]) -> torch.dtype:
    """As `torch.result_type`: a scalar counts only if it is a higher kind of number than the rest."""
    ranked = [each.dtype for each in operands if each.modes]
    scalars = [each.dtype for each in operands if not each.modes]
    if not ranked or not scalars:
        return _promoted(ranked + scalars)
    dtype, scalar = _promoted(ranked), _promoted(scalars)
    if scalar.is_complex and dtype.is_floating_point:
        return torch.complex128 if dtype == torch.float64 else torch.complex64
    return _promoted([dtype, scalar]) if category(scalar) > category(dtype) else dtype


def _dtypes(request: Request, operands: Sequence[NamedOperand]) -> tuple[torch.dtype, torch.dtype]:
    for keyword, dtype in (("compute_dtype", request.compute_dtype), ("out_dtype", request.out_dtype)):
        if dtype is not None and not isinstance(dtype, torch.dtype):
            raise ValueError(f"{keyword} must be a torch.dtype, not {dtype!r}")
    promoted = _result_type(operands)
    out = promoted if request.out_dtype is None else request.out_dtype
    if request.compute_dtype is None:
        return _promoted([widened(promoted), widened(out)]), out
    for each in operands:
        if category(each.dtype) > category(request.compute_dtype):
            raise ValueError(
                f"compute_dtype {request.compute_dtype} cannot hold operand {each.name} ({each.dtype})"
            )
    return request.compute_dtype, out


def _op(op: Any, dtype: torch.dtype) -> str:
    if not isinstance(op, str) or _ALIASES.get(op, op) not in OPS:
        raise ValueError(f"unknown op {op!r}. Valid: {', '.join((*OPS, *_ALIASES))}")
    if dtype.is_complex and op in ("min", "max"):
        raise ValueError(f"op {op!r} needs real numbers, not {dtype}")
    return _ALIASES.get(op, op)
