"""An ATen call without its data, and a small call that eager accepts if and only if it accepts that one.

Eager's checks of sizes nearly always compare them. So a miniature numbers the distinct sizes 2, 3, 4 and
so on, in order. The few ops that do arithmetic on sizes are listed at the end.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxfuse._compat.aten import named_arguments, size_parameters
from fxfuse.ir import symbolic
from fxfuse.ir.sizes import Size, Symbol, evaluate, symbols_of

aten = torch.ops.aten
MOST_ELEMENTS = 2**16  # a CPU takes under a millisecond over so many
_INDEX_PARAMETERS = ("index", "indices", "target")


class TensorSpec(NamedTuple):
    dtype: torch.dtype
    sizes: tuple[Any, ...]  # ints, or polynomials in dynamic sizes
    is_index: bool
    on_host: bool  # a CPU tensor in an op on another device


class Extent(NamedTuple):
    """A size or a position, given as a number."""

    size: Any


class Constant(NamedTuple):
    value: Any
    kind: type  # 1, 1.0 and True are equal, but eager tells them apart


class Signature(NamedTuple):
    """Each argument is a TensorSpec, an Extent, a Constant or a tuple of those."""

    op: Any
    arguments: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> Signature:
        """From traced arguments."""

        def describe(name: str, x: Any) -> Any:
            if isinstance(x, list | tuple):
                return tuple(describe(name, each) for each in x)
            if isinstance(x, Tensor):
                is_index = name in _INDEX_PARAMETERS and not x.is_floating_point()
                sizes = tuple(map(symbolic.to_size, x.shape))
                return TensorSpec(x.dtype, sizes, is_index, on_host=x.device != device)
            if name in size_parameters(op) and x is not None:
                return Extent(symbolic.to_size(x))
            return _constant(stand_in(x) if isinstance(x, symbolic.Symbolic) else x)

        named = named_arguments(op, args, kwargs)
        named.pop("generator", None)
        return Signature(op, tuple((name, describe(name, x)) for name, x in named.items()))

    def leaves(self) -> Iterator[Any]:
        for _, argument in self.arguments:
            yield from argument if type(argument) is tuple else [argument]

    def operands(self) -> list[TensorSpec]:
        return [leaf for leaf in self.leaves() if isinstance(leaf, TensorSpec)]

    def sizes(self) -> list[Any]:
        extents = [leaf.size for leaf in self.leaves() if isinstance(leaf, Extent)]
        return [size for operand in self.operands() for size in operand.sizes] + extents

    def map(self, change: Callable[[Any], Any]) -> dict[str, Any]:
        """The arguments by name, with each leaf changed."""
        return {name: tuple(map(change, x)) if type(x) is tuple else change(x) for name, x in self.arguments}

    def resized(self, new_size: Callable[[Any], Size]) -> Signature:
        def resize(leaf: Any) -> Any:
            if isinstance(leaf, TensorSpec):
                return leaf._replace(sizes=tuple(map(new_size, leaf.sizes)))
            return Extent(new_size(leaf.size)) if isinstance(leaf, Extent) else leaf

        return Signature(self.op, tuple(self.map(resize).items()))

    def symbols(self) -> set[Symbol]:
        return {symbol for size in self.sizes() for symbol in symbols_of(size)}

    def at(self, values: Mapping[Symbol, int]) -> Signature:
        return self.resized(lambda size: evaluate(size, values)) if values else self


def _constant(value: Any) -> Constant:
    return Constant(value, type(value))


def stand_in(number: Any) -> Any:
    """For a dynamic number that isn't a size. A lowering declines it if another value may be an error."""
    if (traced := symbolic.traced_value(number)) is not None:
        return traced
    return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}[type(number)]


def miniature(call: Signature) -> Signature | None:
    """None if there is no telling without running a large call. Every size must be an int."""
    if call.op in DERIVES_SIZES:
        return call if _is_small(call) else None
    if restate := _RESTATED.get(call.op):
        if (arguments := restate(dict(call.arguments))) is None:
            return None
        call = Signature(call.op, tuple(arguments.items()))
    ranks = {size: rank for rank, size in enumerate(sorted({0, 1, *map(abs, call.sizes())}))}
    small = call.resized(lambda size: -ranks[-size] if size < 0 else ranks[size])
    # With very many dimensions, even those sizes are too large.
    return small if _is_small(small) else small.resized(lambda size: max(-1, min(size, 1)))


def _is_small(call: Signature) -> bool:
    lists = (x for _, x in call.arguments if type(x) is tuple)
    shapes = [[leaf.size for leaf in each if isinstance(leaf, Extent)] for each in lists]
    return all(math.prod(shape) <= MOST_ELEMENTS for shape in shapes + [x.sizes for x in call.operands()])


# Their sizes must be sums, products or quotients of each other, which tracing checks.
DERIVES_SIZES = {
    aten.avg_pool2d.default,
    aten.avg_pool2d_backward.default,
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
    aten.pixel_shuffle.default,
    aten.pixel_unshuffle.default,
    aten.glu_backward.default,
    aten.native_group_norm_backward.default,
    aten.slice_backward.default,
    aten.diagonal_backward.default,
    aten.as_strided_scatter.default,
}

# The rest have an equivalent call that only compares sizes. Each function gives its arguments, or None.
Arguments = dict[str, Any]


def _with_size(x: TensorSpec, dim: int, size: int) -> TensorSpec:
    sizes = list(x.sizes)
    sizes[dim] = size
    return x._replace(sizes=tuple(sizes))


def _whole_slice(given: Arguments) -> Arguments | None:
    base, dim = given["self"], given.get("dim", _constant(0))
    bounds = [getattr(given.get(name), "size", None) for name in ("start", "end", "step")]
    if not -len(base.sizes) <= dim.value < len(base.sizes) or (bounds[2] is not None and bounds[2] <= 0):
        return given
    length = len(range(base.sizes[dim.value])[slice(*bounds)])
    return {"self": _with_size(base, dim.value, length), "src": given["src"], "dim": dim}


def _one_group(given: Arguments) -> Arguments | None:
    x, groups = given["input"], given["group"].value
    if groups <= 0 or given["C"].size % groups or len(x.sizes) < 2:
        return None
    return given | {"input": x._replace(sizes=(*x.sizes[:2], 1)), "HxW": Extent(1), "group": _constant(1)}


def _one_gate(given: Arguments) -> Arguments | None:
    x, dim = given["self"], given.get("dim", _constant(-1)).value
    return given | {"self": _with_size(x, dim, 2)} if x.sizes and x.sizes[dim] % 2 == 0 else None


def _one_step(given: Arguments) -> Arguments:
    unit = {"start": 0, "end": 1, "step": 1}
    return given | {name: _constant(given[name].kind(unit[name])) for name in unit.keys() & given.keys()}


def _no_cropping(given: Arguments) -> Arguments:
    return given | {"pad": tuple(Extent(max(each.size, 0)) for each in given["pad"])}


def _unless_cropped(given: Arguments) -> Arguments | None:
    return given if all(each.size >= 0 for each in given["padding"]) else None


def _unless_masked(given: Arguments) -> Arguments | None:
    """The number of values must be that of the mask's true elements."""
    dtypes = {each.dtype for each in given["indices"] if isinstance(each, TensorSpec)}
    return given if dtypes.isdisjoint([torch.bool, torch.uint8]) else None


_RESTATED: dict[Any, Callable[[Arguments], Arguments | None]] = {
    aten.slice_scatter.default: _whole_slice,
    aten.native_group_norm.default: _one_group,
    aten.glu.default: _one_gate,
    aten.arange.default: _one_step,
    aten.arange.start: _one_step,
    aten.arange.start_step: _one_step,
    aten.constant_pad_nd.default: _no_cropping,
    aten.index_put.default: _unless_masked,
    aten._unsafe_index_put.default: _unless_masked,
}
for _kind, _rank in itertools.product(("reflection", "replication"), (1, 2, 3)):
    _RESTATED[getattr(aten, f"{_kind}_pad{_rank}d").default] = _unless_cropped
