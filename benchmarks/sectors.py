"""Counts the 32-byte sectors that a launch's warps touch, by running some of its programs in the emulator."""

from __future__ import annotations

import math
import mmap
import random
from collections.abc import Sequence

import numpy as np

from tests.support import ptx
from tests.support.ptx.launch import load

SAMPLE = 32  # programs, one from each part of the grid
ROOM = 1 << 33  # bytes of addresses for each tensor; only the pages that are touched take memory
MOST_TENSORS = 1024
_NO_RESERVE = 0x4000  # Linux's MAP_NORESERVE


class Tensors:
    """Stand-ins that are all zeros. So an index that is loaded from one is 0."""

    def __init__(self) -> None:
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
        self.memory = np.frombuffer(mmap.mmap(-1, ROOM * MOST_TENSORS, flags), np.uint8)
        self.start = self.memory.ctypes.data
        self.numbers: dict[object, int] = {}

    def address(self, name: object, contents: Sequence[int] = ()) -> int:
        offset = self.numbers.setdefault(name, len(self.numbers)) * ROOM
        self.memory[offset : offset + 8 * len(contents)].view(np.int64)[:] = contents
        return self.start + offset


def count(
    code: str, grid: Sequence[int], arguments: Sequence[int], shared_bytes: int, tensors: Tensors
) -> tuple[float, float]:
    """Estimates for the whole grid: the sectors touched, and the bytes wanted."""
    programs = math.prod(grid)
    edges = np.linspace(0, programs, min(programs, SAMPLE) + 1).astype(int).tolist()
    sample = list(map(random.Random(0).randrange, edges[:-1], edges[1:]))
    scratch = [0] * (len(load(code).module.entry.parameters) - len(arguments))
    everything = [(tensors.start, tensors.start + tensors.memory.nbytes)]
    traffic = ptx.run(code, tuple(grid), [*arguments, *scratch], shared_bytes, everything, sample).traffic()
    return traffic.sectors * programs / len(sample), traffic.wanted * programs / len(sample)
