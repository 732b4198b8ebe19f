"""Packs intervals of time into one block of memory."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

ALIGNMENT = 512  # the most that torch's allocators give: libraries choose their kernels by alignment
Interval = tuple[int, int, int]  # first command, last command, bytes


def place(intervals: Sequence[Interval]) -> tuple[list[int], int]:
    """An offset for each, and the size of the block. No one order of placing is always the best."""
    orders = (
        lambda first, last, nbytes: (-nbytes, first),  # the largest first
        lambda first, last, nbytes: (first - last, -nbytes),  # the longest lived
        lambda first, last, nbytes: (first - last - 1) * nbytes,  # the product of the two
    )
    return min((_first_fit(intervals, order) for order in orders), key=lambda found: found[1])


def _first_fit(intervals: Sequence[Interval], order: Callable[..., Any]) -> tuple[list[int], int]:
    offsets, total = [0] * len(intervals), 0
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # the ranges in use at each command
    for index in sorted(range(len(intervals)), key=lambda index: order(*intervals[index])):
        first, last, nbytes = intervals[index]
        size, offset = -(-nbytes // ALIGNMENT) * ALIGNMENT, 0
        for start, end in sorted({span for at in range(first, last + 1) for span in taken[at]}):
            if offset + size <= start:
                break
            offset = max(offset, end)
        for at in range(first, last + 1):
            taken[at].append((offset, offset + size))
        offsets[index], total = offset, max(total, offset + size)
    return offsets, total
