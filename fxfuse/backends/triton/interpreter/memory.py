"""The memory of one interpreted launch: checked loads and stores, and who touched what.

An access is kept as runs of consecutive bytes. Most accesses are a few runs, so the checks cost little,
and they cost nothing for the bytes that a widely strided tensor skips.
"""

import ctypes
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np

from fxfuse.errors import KernelCheckError

Runs = tuple[np.ndarray, np.ndarray]  # first addresses, and addresses one past the end
_memory_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Span:
    """The bytes from a tensor's first element to its last."""

    name: str
    start: int
    end: int


def poison(itemsize: int) -> int:
    """Bits that are NaN in every float type of this size, and a wild value as an integer."""
    return {1: 0x7D, 2: 0x7FDD, 4: 0x7FDD_7FDD, 8: 0x7FFD_7FDD_7FDD_7FDD}[itemsize]


def raw(start: int, end: int) -> memoryview:
    """The process's own memory between two addresses."""
    return _memory_view(start, end - start, 0x200)  # PyBUF_WRITE


class Memory:
    def __init__(self, spans: list[Span]) -> None:
        self.spans = sorted(spans, key=lambda span: span.start)
        self.starts = np.array([0, *(span.start for span in self.spans)])
        self.reach = np.maximum.accumulate([0, *(span.end for span in self.spans)])
        self.program = 0
        self.site: Hashable = None  # the statement being run
        self.loads: dict[Hashable, list[Runs]] = defaultdict(list)
        self.stores: dict[Hashable, list[Runs]] = defaultdict(list)
        self.touched: dict[int, list[Runs]] = defaultdict(list)

    def load(self, addresses: np.ndarray, dtype: np.dtype, span: Span | None) -> np.ndarray:
        window, index = self._access("load", addresses, dtype, span, self.loads)
        return window.copy() if index is None else window.take(index)

    def store(self, addresses: np.ndarray, values: np.ndarray, span: Span | None) -> None:
        window, index = self._access("store", addresses, values.dtype, span, self.stores)
        window[slice(None) if index is None else index] = values

    def _access(
        self, verb: str, addresses: np.ndarray, dtype: np.dtype, span: Span | None, log: dict
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Check and log flat `addresses`. Gives the memory around them, and their places unless in order."""
        if not addresses.size:
            return np.empty(0, dtype), None
        addresses, width = addresses.view(np.int64), dtype.itemsize
        breaks = np.flatnonzero(np.diff(addresses) != width)
        starts, ends = addresses[np.append(0, breaks + 1)], addresses[np.append(breaks, -1)] + width
        if span:
            outside = (starts < span.start) | (ends > span.end)
        else:  # a pointer made from an integer may point into any tensor
            outside = ends > self.reach[np.searchsorted(self.starts, starts, "right") - 1]
        if (outside := outside | (starts <= 0) | (ends <= 0)).any():
            run = outside.argmax()
            where = self._describe(int(starts[run]), int(ends[run]), span)
            raise KernelCheckError(f"{verb} out of bounds: {where}")
        # A tensor mapped from a file may itself start anywhere, which the CPU allows.
        if span and ((starts - span.start) % width).any():
            raise KernelCheckError(f"{verb} of {width} bytes from a misaligned address")
        runs = union([(starts, ends)])
        log[self.site].append(runs)
        self.touched[self.program].append(runs)
        low, high = int(runs[0][0]), int(runs[1][-1])
        window = np.frombuffer(raw(low, high), dtype)
        return window, ((addresses - low) >> (width.bit_length() - 1) if breaks.size else None)

    def check_races(self, scatters: bool = False) -> None:
        """Raise if a byte that was written was touched by two programs.

        In a kernel that `scatters`, one statement may write a byte twice, if nothing else touches it.
        """
        if len(self.touched) < 2 or not self.stores:
            return
        each = {program: union(runs) for program, runs in self.touched.items()}
        shared = _overlaps(each.values())
        stored = [union(site) for site in self.stores.values()]
        if scatters:
            loaded = [runs for site in self.loads.values() for runs in site]
            stored = [_overlaps([*stored, union(loaded)] if loaded else stored)]
            if not stored[0][0].size:
                return
        written = union(stored)
        after = np.searchsorted(written[1], shared[0], "right")  # the first written run to end later
        first = np.maximum(shared[0], np.append(written[0], np.iinfo(np.int64).max)[after])
        if (racy := first < shared[1]).any():
            byte = int(first[racy.argmax()])
            one, other, *_ = (p for p, (low, high) in each.items() if ((low <= byte) & (byte < high)).any())
            where = self._describe(byte, byte + 1, None)
            raise KernelCheckError(f"race: programs {one} and {other} both touch {where}, which is written")

    def _describe(self, start: int, end: int, span: Span | None) -> str:
        span = span or next((span for span in self.spans if span.start <= start < span.end), None)
        if span is None:
            return f"address {start:#x} is in no tensor that was passed"
        return f"bytes {start - span.start}:{end - span.start} of the {span.end - span.start} in {span.name}"


def distinct_bytes(log: dict[Hashable, list[Runs]]) -> int:
    """The sum, over statements, of the distinct bytes that each touched."""
    return sum(int((ends - starts).sum()) for starts, ends in map(union, log.values()))


def union(runs: Iterable[Runs]) -> Runs:
    """The same bytes as sorted runs that don't meet."""
    starts, ends = _sorted(runs)
    gaps = starts[1:] > ends[:-1]
    return starts[np.append(True, gaps)], ends[np.append(gaps, True)]


def _overlaps(unions: Iterable[Runs]) -> Runs:
    """The bytes that are in more than one."""
    starts, ends = _sorted(unions)
    again = starts[1:] < ends[:-1]
    return starts[1:][again], ends[:-1][again]


def _sorted(runs: Iterable[Runs]) -> Runs:
    """Starts and ends sorted apart, which keeps the number of runs that cover each byte."""
    starts, ends = (np.sort(np.concatenate(part)) for part in zip(*runs))
    return starts, ends
