"""Global, shared and local memory. Every access is checked, and logged for the search for races."""

from dataclasses import dataclass

import numpy as np

from fxfuse.backends.triton.gpu import SECTOR
from fxfuse.backends.triton.interpreter.memory import raw
from tests.support.ptx import floats
from tests.support.ptx.errors import Fault, Race
from tests.support.ptx.races import Access


@dataclass(frozen=True)
class Request:
    """One instruction's accesses, with an element for each thread that takes part."""

    text: str
    addresses: np.ndarray
    nbytes: int  # for each thread
    warps: np.ndarray
    barriers: np.ndarray  # how many each thread has passed


@dataclass(frozen=True)
class Traffic:
    """Of global memory, summed over each warp's execution of each load and store."""

    sectors: int
    wanted: int  # distinct bytes


class Memory:
    """Subclasses say where the bytes are, with `window`."""

    def __init__(self):
        self.log = []

    def load(self, request):
        """A row of bytes for each thread."""
        cells, index = self._locate(request, is_store=False)
        self._record(request, None)
        return cells.take(index).view(np.uint8).reshape(-1, request.nbytes)

    def store(self, request, rows):
        cells, index = self._locate(request, is_store=True)
        values = np.ascontiguousarray(rows).view(cells.dtype)[:, 0]
        changed = _differ(cells.take(index), values)
        cells[index] = values  # `put` would copy a window that has `values` in one of its gaps
        if self.clash(request, index, _differ(cells.take(index), values)):
            raise Race("two threads store different values at one address")
        self._record(request, changed)

    def clash(self, request, index, lost):
        """`lost` are the threads whose value another has overwritten, in the same instruction."""
        return lost.any()

    def add(self, request, rows, type):
        """Atomic additions don't race with each other, so they are logged as loads."""
        cells, index = self._locate(request, is_store=True)
        places, which = np.unique(index, return_inverse=True)
        totals = floats.decode(cells.take(places).view(rows.dtype), type).reshape(len(places), -1)
        np.add.at(totals, which, floats.decode(rows, type))
        cells[places] = floats.encode(totals, type).view(cells.dtype)
        self._record(request, None)

    def _locate(self, request, is_store):
        if np.bitwise_or.reduce(request.addresses) % request.nbytes:
            raise Fault(f"a misaligned access of {request.nbytes} bytes")
        start, window = self.window(request, is_store)
        index = (request.addresses - start) >> (request.nbytes.bit_length() - 1)
        return window.view(f"V{request.nbytes}"), index

    def _record(self, request, changed):
        addresses, steps = request.addresses, np.diff(request.addresses)
        breaks = ((steps != request.nbytes) & (steps != 0)) | (np.diff(request.warps) != 0)
        if changed is not None:
            breaks |= np.diff(changed)
        lasts = np.append(np.flatnonzero(breaks), len(steps))
        firsts = np.append(0, lasts[:-1] + 1)
        runs = addresses[firsts], addresses[lasts] + request.nbytes
        owners = request.warps[firsts], request.barriers[firsts]
        changes = np.zeros(len(firsts), bool) if changed is None else changed[firsts]
        self.log.append(Access(request.text, changed is not None, *runs, *owners, changes))


def _differ(a, b):
    words = (a.view(f"u{min(a.itemsize, 8)}") != b.view(f"u{min(a.itemsize, 8)}")).reshape(len(a), -1)
    return words[:, 0] | words[:, -1]


class GlobalMemory(Memory):
    """The process's own, within the allocations."""

    def __init__(self, allocations):
        super().__init__()
        self.starts, self.ends = np.array(sorted([(0, 0), *allocations])).T

    def window(self, request, is_store):
        addresses = request.addresses
        low, high = int(addresses.min()), int(addresses.max()) + request.nbytes
        end_of = lambda address: self.ends[np.searchsorted(self.starts, address, "right") - 1]
        if low <= 0 or high > end_of(low):
            outside = (addresses <= 0) | (addresses > end_of(addresses) - request.nbytes)
            if outside.any():
                raise Fault(f"address {int(addresses[outside.argmax()]):#x} is out of bounds")
        return low, np.frombuffer(raw(low, high), np.uint8)

    def traffic(self):
        sectors = wanted = 0
        for access in self.log:
            sectors += _covered(access.warps, access.starts // SECTOR, -(-access.ends // SECTOR))
            wanted += _covered(access.warps, access.starts, access.ends)
        return Traffic(sectors, wanted)


def _covered(warps, starts, ends):
    """The length of the union of each warp's runs, summed."""
    starts, ends = (x[np.lexsort((x, warps))] for x in (starts, ends))  # `warps` is in order already
    reached = np.where(np.diff(warps, prepend=-1) == 0, np.roll(ends, 1), starts)
    return int((ends - np.maximum(starts, reached)).sum())


class Scratch(Memory):
    """Shared or local memory, which starts with nothing written."""

    def __init__(self, name, nbytes):
        super().__init__()
        self.name = name
        self.bytes, self.written = np.zeros(nbytes, np.uint8), np.zeros(nbytes, np.uint8)

    def window(self, request, is_store):
        offsets = request.addresses
        if offsets.min() < 0 or offsets.max() + request.nbytes > len(self.bytes):
            raise Fault(f"an access is out of bounds in {self.name} memory")
        written, index = self.written.view(f"V{request.nbytes}"), offsets // request.nbytes
        if is_store:
            written.put(index, np.ones(request.nbytes, np.uint8).view(written.dtype))
        elif not written.take(index).view(np.uint8).all():
            raise Fault(f"a load of {self.name} memory that nothing wrote")
        return 0, self.bytes

    def clash(self, request, index, lost):
        """One warp's lanes may differ: with contraction, each rounds its copy of a total in its own way."""
        if not lost.any():
            return False
        last_warp = np.zeros(index.max() + 1, request.warps.dtype)
        last_warp[index] = request.warps
        return (last_warp[index] != request.warps)[lost].any()
