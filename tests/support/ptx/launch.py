"""One launch of a kernel: its programs in batches, and then the search for races between them."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from fxfuse.collection import without_collection
from tests.support.ptx import races
from tests.support.ptx.blocks import blocks_of
from tests.support.ptx.memory import GlobalMemory
from tests.support.ptx.parser import Module, parse
from tests.support.ptx.threads import Threads

BATCH = 1 << 14  # threads: enough to hide Python's time for each instruction, and few enough for the cache


@dataclass(frozen=True)
class Kernel:
    module: Module
    blocks: dict  # of each function
    tables: dict  # the module's, as arrays whose addresses the kernel can use


@functools.lru_cache(16)
@without_collection()
def load(ptx):
    module = parse(ptx)
    blocks = {function: blocks_of(function) for function in module.functions.values()}
    tables = {name: np.frombuffer(data, np.uint8).copy() for name, data in module.tables.items()}
    return Kernel(module, blocks, tables)


def run(ptx, grid, arguments, shared_bytes, allocations, programs=None):
    """`arguments` are integers, or the bits of floats. `allocations` are the (start, end) it may touch.

    With `programs`, only those are run. Returns the global memory, which can count its traffic.
    """
    kernel = load(ptx)
    tables = [(table.ctypes.data, table.ctypes.data + table.nbytes) for table in kernel.tables.values()]
    memory = GlobalMemory([*allocations, *tables])
    values = [np.array([value % 2**64], np.uint64) for value in arguments]
    programs = np.arange(math.prod(grid)) if programs is None else np.asarray(programs)
    step = max(BATCH // kernel.module.threads, 1)
    with np.errstate(all="ignore"):
        for start in range(0, len(programs), step):
            Threads(kernel, programs[start : start + step], grid, shared_bytes, memory).run(values)
    races.check(memory.log, kernel.module.threads // races.WARP, "global")
    return memory
