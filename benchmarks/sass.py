"""Counts what one launch executes, from its machine code for an H100."""

from __future__ import annotations

import re
from dataclasses import dataclass

from benchmarks.mock_h100 import H100

_LINE = re.compile(r"^\s+/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?\s*(\S+?)( .*?)?\s*;", re.MULTILINE)
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
SLOW_PATH = 8 * 16  # bytes of instructions that set up a call, at most
MOST_PROGRAMS = 32  # resident on one multiprocessor


@dataclass(frozen=True)
class Work:
    """Totals over all threads. Both sides of a branch count, and slow paths that are called don't."""

    instructions: float
    accesses: float  # of global memory
    nbytes: float


def work(sass: str, threads: int, trips: int) -> Work:
    """`trips` is how many times each loop of the source runs."""
    code = [(int(at, 16), guard, op, rest) for at, guard, op, rest in _LINE.findall(sass)]
    called = [int(rest.split()[-1], 16) for _, _, op, rest in code if op.startswith("CALL.REL")]
    idle = [at for at, _, op, rest in code if op == "BRA" and int(rest.split()[-1], 16) == at]
    code = [line for line in code if line[0] < min(called + idle)]
    runs = dict.fromkeys((line[0] for line in code), 1.0)
    for end, _, op, rest in code:
        if op == "BRA" and (start := int(rest.split()[-1], 16)) < end:
            body = [line for line in code if start <= line[0] <= end]
            if any(line[2].startswith(("LDG", "STG")) for line in body):
                unrolled = _unrolled("\n".join(line[2] + line[3] for line in body), trips)
                runs.update((line[0], trips / unrolled) for line in body)
    for at, _, op, rest in code:
        if op == "BRA" and 0 < (end := int(rest.split()[-1], 16)) - at <= SLOW_PATH:
            skipped = [line for line in code if at < line[0] < end]
            if any(line[2].startswith("CALL") for line in skipped):
                runs.update((line[0], 0) for line in skipped)
    accesses = [(at, op.split(".")) for at, _, op, _ in code if op.split(".")[0] in ("LDG", "STG", "LDGSTS")]
    width = lambda flags: next((_WIDTHS[flag] for flag in flags if flag in _WIDTHS), 4)
    return Work(
        threads * sum(runs.values()),
        threads * sum(runs[at] for at, _ in accesses),
        threads * sum(runs[at] * width(flags) for at, flags in accesses),
    )


def _unrolled(body: str, trips: int) -> int:
    """How many of the source's trips one trip makes, by a counter that is compared with a constant."""
    for counter, step in re.findall(r"(?:IADD3|VIADD) (U?R\d+), (?:U?P\w+, )*\1(?:\.reuse)?, (0x\w+)", body):
        bound = re.search(rf"ISETP\.\w+(?:\.U32)?\.AND \w+, \w+, {counter}(?:\.reuse)?, (0x\w+)", body)
        if bound and int(bound[1], 16):
            last, stride = int(bound[1], 16), int(step, 16)
            exact = [stride * count // last for count in (trips - 1, trips) if stride * count % last == 0]
            times = max(exact[0] if exact else round(trips / (last / stride + 1)), 1)
            # A pipeline's stage is such a counter too, but doesn't repeat the accesses.
            if all(len(re.findall(kind, body)) % times == 0 for kind in (r"LDG(?:STS)?\.", r"STG\.")):
                return times
    return 1


def occupancy(registers: int, warps: int, shared: int) -> float:
    """The share of a multiprocessor's threads that can be resident. Registers come in eights."""
    threads = warps * H100.warp_size
    programs = min(
        MOST_PROGRAMS,
        H100.max_threads_per_multi_processor // threads,
        H100.regs_per_multiprocessor // (-(-registers // 8) * 8 * threads),
        H100.shared_memory_per_multiprocessor // (shared + 1024),
    )
    return programs * threads / H100.max_threads_per_multi_processor
