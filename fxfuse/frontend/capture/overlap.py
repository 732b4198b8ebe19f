"""Which tensors have bytes in common. Addresses decide: two storages may wrap one NumPy array."""

import operator
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx

from fxfuse._compat import tensors
from fxfuse._compat.storage import address_of, storage_of
from fxfuse.frontend.nodes import value_of
from fxfuse.ir.sizes import span
from fxfuse.ir.steps import leaves
from fxfuse.ir.symbolic import hint, symbols_in

_REAL = 0  # the address space of every tensor that has data, on any device
REMEMBERED = 32  # sets of addresses that passed; an allocator hands out the same few again and again


class Overlap(NamedTuple):
    """Two values whose bytes may meet, by their positions in a list."""

    first: int
    second: int
    offsets: tuple[int, int] | None  # where they start in their storage, if they share one


class _ByteRange(NamedTuple):
    space: int
    start: int
    end: int
    position: int
    storage: int
    offset: int


def parts_in(tree: Any) -> list[Tensor]:
    """The strided tensors of these nodes or values, with those that subclasses wrap."""
    return [part for leaf in leaves([fx.map_arg(tree, value_of)]) for part in tensors.parts(leaf)]


def storages_in(tree: Any) -> set[int]:
    return set(map(storage_of, parts_in(tree)))


def overlaps(values: Sequence[Any], written: Collection[int]) -> set[Overlap]:
    """The pairs of which one is written to."""
    return {
        Overlap(a.position, b.position, (a.offset, b.offset) if a.storage == b.storage else None)
        for a, b in _meeting(values, written, _extent)
    }


def _meeting(
    values: Sequence[Any], written: Collection[int], extent: Callable[[Tensor, int], _ByteRange]
) -> Iterator[tuple[_ByteRange, _ByteRange]]:
    extents = sorted(extent(x, at) for at, each in enumerate(values) for x in tensors.parts(each))
    for at, a in enumerate(extents):
        for later in range(at + 1, len(extents)):
            if (b := extents[later]).space != a.space or b.start >= a.end:
                break
            if a.position != b.position and (a.position in written or b.position in written):
                yield a, b


def _extent(x: Tensor, position: int) -> _ByteRange:
    storage, offset = storage_of(x), hint(x.storage_offset()) * x.itemsize
    space, start = (_REAL, address_of(x)) if tensors.has_data(x) else (storage, offset)
    return _ByteRange(space, start, start + traced_length(x), position, storage, offset)


def may_overlap(nodes: Sequence[Any], written: Collection[int]) -> set[tuple[int, int]]:
    """The positions of such pairs among Dynamo's nodes, at any value of the dynamic sizes."""

    def reach(x: Tensor, position: int) -> _ByteRange:
        moves = symbols_in(x) or symbols_in(x.storage_offset())
        return _extent(x, position)._replace(start=0, end=sys.maxsize) if moves else _extent(x, position)

    return {(a.position, b.position) for a, b in _meeting(list(map(value_of, nodes)), written, reach)}


def overlap_test(traced: Sequence[Any], written: Collection[int]) -> Callable[[Sequence[Any]], bool]:
    """A function that says whether `overlaps` would find any, in a call with plain tensors like these.

    It runs on every call, so it reads little but addresses unless some tensors do meet.
    """
    watched = [at for at, x in enumerate(traced) if tensors.parts(x)]
    dynamic = [at for at in watched if symbols_in(traced[at])]
    static = [at for at in watched if not symbols_in(traced[at])]
    pick = operator.itemgetter(*static, *dynamic)
    static_lengths = [traced_length(traced[at]) for at in static]
    harmless: set[tuple[int, ...]] = set()

    def test(args: Sequence[Any]) -> bool:
        starts = tuple(map(address_of, pick(args)))
        lengths = tuple([_length(args[at]) for at in dynamic]) if dynamic else ()
        if (places := starts + lengths) in harmless:
            return False
        # Ranges are apart if the nth lowest end is no higher than the next lowest start.
        ends = sorted(map(operator.add, starts, [*static_lengths, *lengths]))
        if any(map(operator.gt, ends, sorted(starts)[1:])) and overlaps(args, written):
            return True
        if len(harmless) >= REMEMBERED:
            harmless.clear()
        harmless.add(places)
        return False

    return test


def _length(x: Tensor) -> int:
    """Its bytes from the first to the last."""
    return x.nbytes if x.is_contiguous() else span(x.shape, x.stride()) * x.itemsize


def traced_length(x: Tensor) -> int:
    """Its bytes from the first to the last, if its sizes may be symbolic, as they stay after tracing."""
    return span(list(map(hint, x.shape)), list(map(hint, x.stride()))) * x.itemsize
