"""Times `fxfuse.modes` against plain torch, in eager and under Inductor, on small and large tensors.

    python -m benchmarks.modes [CASE ...]

Each case is two runs of `fxfuse.compare`: of the plain torch code under each backend, and of the uncompiled
call of `fxfuse.modes`. `compare` empties the caches before each call, so the `host` cases make many calls
on small tensors at a time, and give the host's time for one.
"""

from __future__ import annotations

import argparse
import fnmatch
import functools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

import fxfuse
from benchmarks import workers
from fxfuse import modes
from fxfuse.tools.compare.result import Arm

BUDGET = 0.15  # seconds of steady calls for each arm
HOST_CALLS = 200
MINUTES = 7.0
MOST_SECONDS = 120  # for one case
COPY_SHARE, SPEEDUP = 0.85, 2.0  # the targets for large tensors on a GPU
STRICT = {"on_error": "raise"}
BACKENDS = {"inductor": {"backend": "inductor"}, "fxfuse": {"backend": "fxfuse", "options": STRICT}}


@dataclass(frozen=True)
class Case:
    ours: Callable[..., torch.Tensor]
    plain: Callable[..., torch.Tensor]
    shapes: Sequence[Sequence[int]]
    target: str | None  # "copy" or "speedup"


def permutation(shape: Sequence[int], axes: tuple[int, ...]) -> Case:
    return Case(lambda x: modes.permute(x, axes), lambda x: x.permute(axes).contiguous(), [shape], "copy")


def contraction(equation: str, extents: dict[str, int], target: str | None = "speedup") -> Case:
    p, q, out = equation.replace("->", ",").split(",")
    shapes = [[extents[mode] for mode in term] for term in (p, q)]
    return Case(
        lambda a, b: modes.contract(a, p, b, q, out),
        lambda a, b: torch.einsum(equation, a, b),
        shapes,
        target,
    )


def cases(large: bool) -> dict[str, Case]:
    """Large tensors have 64M elements, which is several times an H100's cache."""
    sizes = lambda *shape: shape if large else (4,) * len(shape)
    i, j = sizes(8192, 8192)
    square = {"i": i, "j": j, "t": 4}
    cube = dict(zip("bikj", (64, 1024, 1024, 256) if large else (2, 12, 12, 12)))
    return {
        "permute2": permutation((i, j), (1, 0)),
        "permute3": permutation(sizes(256, 512, 512), (2, 0, 1)),
        "permute4": permutation(sizes(64, 128, 64, 128), (0, 3, 2, 1)),
        "permute5": permutation(sizes(32, 32, 32, 32, 64), (4, 1, 3, 0, 2)),
        "permute6": permutation(sizes(16, 16, 32, 16, 16, 32), (5, 3, 1, 4, 0, 2)),
        "binary": Case(
            lambda a, b: modes.elementwise_binary(a, "ij", b, "j", "ji", "add"),
            lambda a, b: (a + b).t().contiguous(),
            [(i, j), (j,)],
            "speedup",
        ),
        "trinary": Case(
            lambda a, b, c: modes.elementwise_trinary(a, "ij", b, "j", c, "i", "ij", "add", "mul"),
            lambda a, b, c: (a + b) * c[:, None],
            [(i, j), (j,), (i,)],
            "speedup",
        ),
        "reduce": Case(
            lambda x: modes.reduce(x, "ijk", "ki", "sum"),
            lambda x: torch.einsum("ijk->ki", x).contiguous(),
            [sizes(2048, 16, 2048)],
            "speedup",
        ),
        "outer": contraction("i,j->ij", square),
        "hadamard": contraction("ij,ji->ij", square),
        "dot": contraction("ij,ji->", square),
        "row_dots": contraction("ij,ij->i", square),
        "tiny_sum": contraction("it,tj->ij", square),
        "one_sided": contraction("ij,i->i", square),
        "matmul": contraction("ik,kj->ij", cube, None),
        "mode_product": contraction("bki,kj->bji", cube, None),
    }


CASES = {
    f"{name}.{size}": case
    for size in ("large", "host", "small")
    for name, case in cases(size == "large").items()
}


def repeated(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def many(*args: torch.Tensor) -> torch.Tensor:
        for _ in range(HOST_CALLS - 1):
            function(*args)
        return function(*args)

    untraced = torch.compiler.disable(many)
    return lambda *args: untraced(*args)


def measure(name: str, device: str, dtype: str, compiled: bool) -> dict[str, Any]:
    case = CASES[name]
    torch.compiler.reset()
    torch.manual_seed(0)
    args = [torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for shape in case.shapes]
    got, want = case.ours(*args), case.plain(*(x.double() for x in args))
    error = ((got - want).norm() / want.norm()).item()
    if not error <= torch.finfo(got.dtype).eps ** 0.5:  # is it the same function? The tests judge accuracy
        raise AssertionError(f"modes differs from plain torch, by {error:.2g} of the result's norm")
    del got, want
    compare = functools.partial(
        fxfuse.compare, args=args, budget=BUDGET, warm=False, plan=False, progress=False
    )
    wrap, calls = (repeated, HOST_CALLS) if name.endswith(".host") else (lambda function: function, 1)
    plain = compare(wrap(case.plain), backends=BACKENDS if compiled and calls == 1 else ["eager"])
    ours = compare(wrap(case.ours), backends=["eager"])
    arms = {"modes": ours["eager"], **{label: plain[label] for label in plain}}
    busy = lambda arm: arm.profile.seconds if arm.correct and arm.profile else None
    return {
        "hardware": f"{ours.setup.hardware}, torch {torch.__version__}",
        "wall": {label: arm.seconds / calls if arm.correct else None for label, arm in arms.items()},
        "gpu": {label: busy(arm) for label, arm in arms.items()},
        "copy": _share(ours["eager"], ours.setup.least_bytes * calls, ours.setup.copy_rate),
        "faults": [f"{label}: {arm.error}" for label, arm in arms.items() if not arm.correct],
    }


def _share(arm: Arm, least_bytes: int, copy_rate: float | None) -> float | None:
    timed = arm.profile and arm.profile.seconds
    return least_bytes / timed / copy_rate if timed and copy_rate else None


def row(name: str, result: dict[str, Any]) -> dict[str, Any]:
    wall, gpu, copy = result["wall"], result["gpu"], result["copy"]
    over = lambda times, label: times[label] / times["modes"] if times.get(label) and times["modes"] else None
    target = CASES[name].target if name.endswith(".large") and copy else None
    met = target and (copy >= COPY_SHARE if target == "copy" else (over(gpu, "eager") or 0) >= SPEEDUP)
    return {
        "case": name,
        **{f"{label} µs": seconds and seconds * 1e6 for label, seconds in wall.items()},
        "over eager": over(wall, "eager"),
        "GPU over eager": over(gpu, "eager"),
        "GPU over inductor": over(gpu, "inductor"),
        "copy": copy,
        "target": target and f"{target} {'met' if met else 'MISSED'}",
    }


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.modes", description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", default=["*"], help="patterns, such as 'permute*' or '*.small'")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16", "float64"], default="float32")
    parser.add_argument("--quick", action="store_true", help="leave torch.compile out")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="stop then, and print what is done")
    given = parser.parse_args(argv)
    if unknown := [pattern for pattern in given.cases if not fnmatch.filter(CASES, pattern)]:
        parser.error(f"no case is called {unknown[0]!r}. There are: {' '.join(CASES)}")
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU. Try `'*.host' --device cpu`")
    names = [name for name in CASES if any(fnmatch.fnmatch(name, pattern) for pattern in given.cases)]
    with tempfile.TemporaryDirectory() as folder:
        results = workers.run(
            "benchmarks.modes",
            {name: Path(folder, f"{name}.json") for name in names},
            settings={"device": given.device, "dtype": given.dtype, "compiled": not given.quick},
            environment={"TMPDIR": folder, "FXFUSE_BENCHMARK_WORKER": "1"},
            deadline=time.monotonic() + 60 * given.minutes,
            most_seconds=MOST_SECONDS,
        )
    done = {name: result for name, result in results.items() if "error" not in result}
    print(*{f"{result['hardware']}, {given.dtype}" for result in done.values()})
    print("µs is wall time. inductor and fxfuse compile the plain torch code. Above 1, modes is ahead.")
    print("copy is the least traffic over the GPU time of modes, as a share of the card's copy rate.\n")
    print(tabulate([row(*each) for each in done.items()], "keys", "github", floatfmt=".2f"))
    faults = [f"{n}: {fault}" for n, r in results.items() for fault in r.get("faults", [r.get("error")])]
    print(*faults, *(f"{name}: not reached" for name in names if name not in results), sep="\n")
    return int(not done or any(": inductor: " not in fault for fault in faults))


if __name__ == "__main__":
    if os.environ.get("FXFUSE_BENCHMARK_WORKER"):
        workers.serve(measure, restart=lambda result: bool(result.get("faults", True)))
    else:
        sys.exit(main(sys.argv[1:]))
