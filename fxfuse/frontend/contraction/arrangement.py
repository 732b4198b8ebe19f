"""How to see a contraction as one batched matmul, with the fewest elements copied."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from fxfuse._compat.modes import folded
from fxfuse.frontend.contraction.operation import Mode

Group = tuple[Mode, ...]
Arrangement = tuple[Group, Group, Group, Group]  # batch, rows, columns and summed modes, each slowest first
Sizes = Mapping[Mode, int]  # extents, or an operand's strides
NARROWEST = 32  # an estimate of the side below which cuBLAS's tiles are mostly padding


@folded
def arrange(a: Sizes, b: Sizes, out: Group, extents: Sizes, broadcasts: bool) -> Arrangement:
    """For operands with these strides, and a row-major output. Each mode is in at least two of the three.

    `broadcasts` allows a batch mode that only one operand has.
    """
    shared = lambda batch: all(mode in a and mode in b for mode in batch)
    allowed = (each for each in _candidates(a, b, out, extents) if broadcasts or shared(each[0]))
    return min(allowed, key=lambda each: waste(each, a, b, out, extents))


def waste(arrangement: Arrangement, a: Sizes, b: Sizes, out: Group, extents: Sizes) -> int:
    """Elements read and written beyond one pass over each tensor."""
    batch, rows, columns, summed = arrangement
    total = 0
    for strides, free in ((a, rows), (b, columns)):
        seen = _count(batch + free + summed, extents)
        total += seen - _count(tuple(strides), extents)  # each batch reads a shared matrix again
        total += 0 if _is_matrix(strides, batch, free, summed, extents) else 2 * seen
    written = out in (batch + rows + columns, batch + columns + rows)
    return total + (0 if written else 2 * _count(out, extents))


def _candidates(a: Sizes, b: Sizes, out: Group, extents: Sizes) -> Iterator[Arrangement]:
    """A group can be flattened in a tensor only if it is in that tensor's order, so no other is tried.

    A free mode that is slower than the rest may join the batch, with the other operand broadcast along it.
    """
    in_a, in_b = (tuple(sorted(each, key=lambda mode: -each[mode])) for each in (a, b))
    shared = [mode for mode in out if mode in a and mode in b]
    for length, order in itertools.product(range(len(extents)), (out, in_a, in_b)):
        slowest = [m for m in order[:length] if m in out]
        batch = tuple(m for m in dict.fromkeys(order + out) if m in shared or m in slowest)
        rows = [tuple(m for m in each if m in a and m not in b and m not in batch) for each in (out, in_a)]
        columns = [tuple(m for m in each if m in b and m not in a and m not in batch) for each in (out, in_b)]
        summed = [tuple(m for m in each if m not in out) for each in (in_a, in_b)]
        narrowest = min(_count(rows[0], extents), _count(columns[0], extents))
        if len(batch) == len(shared) or narrowest >= NARROWEST:
            yield from itertools.product([batch], rows, columns, summed)


def _count(group: Sequence[Mode], extents: Sizes) -> int:
    return math.prod(extents[mode] for mode in group)


def _is_matrix(strides: Sizes, batch: Group, free: Group, summed: Group, extents: Sizes) -> bool:
    """Whether BLAS can read it where it is: see `prepare_batch_matrix_for_cublas` in ATen."""
    for group in (batch, free, summed):
        for slow, fast in itertools.pairwise(group):
            if strides.get(slow, 0) != strides.get(fast, 0) * extents[fast]:
                return False
    sides = [(strides[group[-1]], _count(group, extents)) for group in (free, summed) if group]
    if len(sides) < 2:
        return all(stride > 0 for stride, _ in sides)
    (fast, width), (slow, _) = sorted(sides)
    return fast == 1 and slow >= width
