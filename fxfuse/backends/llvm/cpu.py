"""The CPU that a plan is made for: its instructions, and its cost model.

The costs are in cycles for one vector of float32, counted from the instructions that each op becomes.
"""

from __future__ import annotations

import functools
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from fxfuse.backends.llvm.functions import INLINE
from fxfuse.backends.llvm.interleaving import short_axis
from fxfuse.errors import ToolchainError
from fxfuse.ir.dtypes import HALVES
from fxfuse.ir.expr import EXACT, Expr, walk
from fxfuse.ir.hardware import Hardware
from fxfuse.ir.index import ZERO, extent, strides_of
from fxfuse.ir.layouts import fastest, memory_order
from fxfuse.ir.primitives import PRIMITIVES
from fxfuse.ir.sizes import at_most, divide, hint, power_of_two_above
from fxfuse.ir.steps import Kernel, volume
from fxfuse.ir.traffic import fast_axes, major_accesses, nbytes, traffic

CLOCK = 3e9  # Judged: cycles a second
SIMPLE = 0.5  # Fact: two vector instructions start in a cycle
DIVISION, INLINE_FUNCTION, LIBRARY_FUNCTION = 5, 12, 50  # Counted
EACH_LANE = 1.5  # Judged: for one element of a gather or scatter
INTEGER_DIVISION = 10  # Judged: for one element, as there is no vector instruction
SHUFFLED = 4  # Judged: the greatest stride that is loaded whole, and then thinned out
ROWS_EACH = 32  # Judged: rows that share a value which is computed for each column
FEWEST_ROWS = 8  # Judged: with fewer, such a value isn't worth storing
SHORT_ROW = 64  # Judged: elements so few that starting a loop along them, or combining its lanes, shows
UNHIDDEN = 0.25  # Judged: of the lesser of the times for memory and arithmetic doesn't overlap with the other
MOST_LANES = 128  # Fact: of the widest vector that strips.py makes. Only AVX-512's have over 64
FEWEST_CORES = 4  # Judged: so that most small machines plan alike


@dataclass(frozen=True)
class InstructionSet:
    name: str
    triple: str  # LLVM's name for the architecture
    features: str
    lanes: int  # float32 elements in a register
    registers: int
    has_fma: bool = True
    converts_float16: bool = True
    narrowest_masked: int | None = None  # the bytes of the narrowest element that an access can skip

    @property
    def register_bytes(self) -> int:
        return self.lanes * torch.float32.itemsize


AVX2 = InstructionSet("AVX2", "x86_64", "+avx2,+fma,+f16c", 8, 16, narrowest_masked=4)
AVX512 = InstructionSet(
    "AVX-512", "x86_64", f"{AVX2.features},+avx512f,+avx512vl,+avx512bw,+avx512dq", 16, 32, narrowest_masked=1
)
SSE2 = InstructionSet("baseline x86-64", "x86_64", "+sse2", 4, 16, has_fma=False, converts_float16=False)
NEON = InstructionSet("AArch64", "aarch64", "+neon", 4, 32)


@dataclass(frozen=True)
class Cpu(Hardware):
    """Nothing here depends on torch's number of threads, so neither do a sum's bits."""

    bandwidth: float = 30e9  # of one core, between the L3 cache's and the memory's
    launch_seconds: float = 2e-6  # with the allocation of a result
    has_quick_roots: bool = False
    instructions: InstructionSet = AVX2
    cores: int = FEWEST_CORES
    outruns_blas: bool = False  # our float32 matmul is faster here than torch's
    block_bytes: int = 1 << 14  # of a block's own values, which stay in the L1 cache: half of the smallest
    row_bytes: int = 1 << 18  # of a row's values that stay in the L2 cache. They are on the stack
    least_shared: float = 20e3  # cycles: the least work that is worth handing to another thread

    @staticmethod
    def host() -> Cpu:
        """With the instructions that eager uses, so `ATEN_CPU_CAPABILITY` lowers them for both."""
        machine = platform.machine()
        if machine == "x86_64":
            instructions = {"AVX512": AVX512, "AVX2": AVX2}.get(torch.backends.cpu.get_cpu_capability(), SSE2)
        elif machine in ("aarch64", "arm64"):
            instructions = NEON
        else:
            raise ToolchainError(f"it has no back end for {machine} on {platform.system()}")
        cores = max(power_of_two_above(os.cpu_count() or 1), FEWEST_CORES)
        return Cpu(
            f"a CPU with {instructions.name}",
            instructions=instructions,
            cores=cores,
            outruns_blas=instructions == AVX512 and _blas_is_held_back(),
        )

    def seconds(self, kernel: Kernel) -> float:
        moved = traffic(kernel) + sum(self._wasted_bytes(kernel))
        times = moved / self.bandwidth, min(self.cycles(kernel, each) for each in _ways(kernel)) / CLOCK
        return self.launch_seconds + max(times) + UNHIDDEN * min(times)

    def running_cycles(self, kernel: Kernel) -> float:
        """On one core, once it is launched."""
        return (self.seconds(kernel) - self.launch_seconds) * CLOCK

    def _wasted_bytes(self, kernel: Kernel) -> list[float]:
        """The rest of the lines that an access touches, if it runs along neither of a block's two axes."""
        blocked = [*fast_axes(kernel)[:2], ZERO]
        across = [(buffer, at) for buffer, at in major_accesses(kernel) if fastest(at) not in blocked]
        return [nbytes(buffer, at) * (self.sector_bytes / buffer.dtype.itemsize - 1) for buffer, at in across]

    def row_fits(self, kernel: Kernel, row: frozenset[Expr], elements: int) -> bool:
        return elements * column_bytes(kernel, row) <= 2 * self.row_bytes

    def vector_axis(self, kernel: Kernel) -> Expr:
        """The axis whose elements are the lanes of a vector. ZERO, if the kernel has none."""
        ways = _ways(kernel)
        return min(ways, key=lambda each: self.cycles(kernel, each)) if len(ways) > 1 else ways[0]

    def cycles(self, kernel: Kernel, along: Expr) -> float:
        """Of the whole kernel on one core, with vectors along that axis."""
        run = vector_run(kernel, along)
        lanes, length = self.instructions.lanes, volume(run)
        rows = volume(kernel.axes) / length
        vectors = rows * -(-length // lanes)
        row_axis = next((each for each in memory_order(kernel, kernel.axes)[::-1] if each not in run), ZERO)
        sharing = min(volume(row_axis.axes), ROWS_EACH)
        transposable = [] if kernel.reduced else fast_axes(kernel)[:2]
        short = short_axis(kernel, along)

        def access(address: Expr, is_load: bool) -> float:
            stride = lane_stride(address, along)
            if stride in (0, 1):
                return SIMPLE
            if is_load and (found := stretch(address, along)) and lanes % found.factor == 0:
                return 2 * SIMPLE
            if is_load and stride is not None and abs(stride) <= SHUFFLED:
                return abs(stride)
            if not is_load and short and stride == extent(short):
                return 3 * SIMPLE
            is_blocked = along in transposable and strides_of(address).get(fastest(address)) == 1
            is_long = hint(extent(fastest(address))) >= lanes
            return (SIMPLE if is_blocked and is_long else EACH_LANE) * min(lanes, length)

        def evaluations(x: Expr) -> float:
            if x.op == "reduce":
                return vectors
            if x.axes.isdisjoint(run):
                return volume(x.axes) if x.reductions else rows * bool(x.axes)
            return vectors if row_axis in x.axes or sharing < FEWEST_ROWS else vectors / sharing

        in_every_row = [store for store in kernel.stores if {along, *row_axis.axes} <= store.axes]
        work = vectors * sum(access(store.address, False) for store in in_every_row)
        for x in walk(kernel.roots):
            work += (access(x.args[0], True) if x.op == "load" else self.op_cycles(x)) * evaluations(x)
        across_lanes = sum(run[:1] == (along,) and along in x.attr[1] for x in kernel.reductions)
        return work + across_lanes * lanes * SIMPLE * volume(kernel.axes.difference(*kernel.reduced))

    def op_cycles(self, x: Expr) -> float:
        if x.op in ("const", "host", "axis", "affine", "after", "bitcast") or x.attr == EXACT:
            return 0
        if x.dtype in HALVES and x.op in ("cast", "add", "sub", "mul"):
            return SIMPLE * (5 if x.dtype == torch.bfloat16 else 2)  # a rounding
        width = max(x.args[-1].dtype.itemsize // 4, 1)
        if x.op in ("quotient", "quot", "rem") or (x.op == "fmod" and not x.dtype.is_floating_point):
            by_constant = isinstance(x.attr[-1], int) if x.attr else x.args[1].op == "const"
            return DIVISION * width if by_constant else INTEGER_DIVISION * self.instructions.lanes
        if x.op in ("div", "rough_div", "reciprocal", "sqrt", "rsqrt"):
            return DIVISION * width * (1 + (x.op == "rsqrt"))
        if x.op in PRIMITIVES and not PRIMITIVES[x.op].basic:
            return INLINE_FUNCTION if (x.op, x.dtype) in INLINE else LIBRARY_FUNCTION * width
        return SIMPLE * width


def _ways(kernel: Kernel) -> list[Expr]:
    """The axes that vectors might run along."""
    order = memory_order(kernel, kernel.axes)
    candidates = list(dict.fromkeys([*fast_axes(kernel)[:2], *order[:-3:-1]]))
    if kernel.combines:  # two lanes must never have one address
        terms = kernel.stores[0].address.args
        return [each for each in candidates if [term for term in terms if each in term.axes] == [each]] + [
            ZERO
        ]
    return candidates or [ZERO]


@functools.cache
def _blas_is_held_back() -> bool:
    """MKL uses AVX-512 only on Intel's CPUs. AMD's do twice the work with it from Zen 5, their family 26."""
    info = Path("/proc/cpuinfo")
    amd = re.search(r"AuthenticAMD\s+cpu family\s*: (\d+)", info.read_text() if info.exists() else "")
    return bool(amd and int(amd[1]) >= 26 and torch.backends.mkl.is_available())


def column_bytes(kernel: Kernel, columns: frozenset[Expr]) -> int:
    """At most so much is on the stack for each column: its totals in two widths, and what all rows share."""
    shared = sum(load.axes <= columns for load in kernel.loads if load.axes)
    return (
        len(kernel.reductions) * (torch.float32.itemsize + torch.float64.itemsize)
        + shared * torch.float32.itemsize
    )


def vector_run(kernel: Kernel, along: Expr) -> tuple[Expr, ...]:
    """The axes that a loop of vectors can cover, the slowest first.

    A short one is a group, such as a group norm's channels or a small image. It joins the axis outside it,
    if only values that are shared by many rows tell the two apart, as those can be stored for each column.
    """
    order = memory_order(kernel, kernel.axes)
    is_short = isinstance(extent(along), int) and volume(along.axes) <= SHORT_ROW
    if not (is_short and len(order) > 2 and order[-1] is along):
        return tuple(along.axes)
    rows, outer = order[-3:-1]
    layouts = [strides_of(address) for _, address in kernel.accesses if rows in address.axes]
    is_dense = all(each.get(outer, 0) == each.get(along, 0) * extent(along) for each in layouts)
    computed = [term for _, address in kernel.accesses for term in address.args if term.op != "axis"]
    is_plain = all(term.axes.isdisjoint((outer, along)) for term in computed)
    is_kept = not any(outer in over for over in kernel.reduced)
    is_looped = all(rows in over for over in kernel.reduced) and volume([rows]) >= FEWEST_ROWS
    return (outer, along) if is_dense and is_plain and is_kept and is_looped else (along,)


def lane_stride(index: Expr, along: Expr) -> int | None:
    """How far it moves from one lane to the next, if that is a constant."""
    if along not in index.axes or index is along:
        return int(index is along)
    if index.op == "within":
        return lane_stride(index.args[0], along)
    if index.op != "affine":
        return None
    total = 0
    for term, stride in strides_of(index).items():
        inner = lane_stride(term, along)
        if inner is None or not isinstance(step := inner * stride, int):
            return None
        total += step
    return total


class Stretch(NamedTuple):
    """Lane n reads the element that is `(phase + n) // factor` after the first lane's."""

    factor: int
    phase: int


def stretch(index: Expr, along: Expr) -> Stretch | None:
    """If it repeats each element, as an upsampled row does. It holds for vectors that start on a multiple."""
    if index.op == "within":
        return stretch(index.args[0], along)
    if index.op == "affine":
        moving = [(term, stride) for term, stride in strides_of(index).items() if along in term.axes]
        return stretch(moving[0][0], along) if len(moving) == 1 and moving[0][1] == 1 else None
    if index.op != "quot" or not isinstance(factor := index.attr[-1], int):
        return None
    (dividend,) = index.args
    if strides_of(dividend) != {along: 1} or not at_most(0, dividend.attr[0]):
        return None
    _, phase = divide(dividend.attr[0], factor)
    return Stretch(factor, phase % factor) if isinstance(phase, int) else None
