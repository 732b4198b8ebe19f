"""Compile times beside Inductor's, with Triton's builds, on a machine with no GPU.

    python -m benchmarks.startup [CASE_OR_SET ...] [--only models|process|growth]

Both compile for a mocked H100 from fake CUDA tensors, and stop before the first launch. Times are CPU
seconds, ptxas's included, so they don't depend on how many builds run at once.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tabulate import tabulate

from benchmarks import workers
from benchmarks.cases import select
from benchmarks.models import LARGE_BATCH
from fxfuse.tools.compare.caches import VARIABLES

DEFAULT = [f"{build.__name__}_b{batch}*" for build, batch in LARGE_BATCH.items()]
FIRST = "layernorm_train"  # the function that a new process compiles
GROWTH = {"layers": (3, 30), "deep": (5_000, 50_000), "chain": (2_000, 20_000)}
Times = dict[str, dict[str, Any]]


def measure(kind: str, names: list[str], folder: Path, warm_up: bool = True) -> Times:
    """In one new process. Each case has caches of its own under `folder`."""
    with tempfile.TemporaryDirectory() as scratch:
        found = workers.run(
            "benchmarks.startup_worker",
            {name: Path(scratch, f"{name}.json") for name in names},
            settings={"kind": kind, "folder": str(folder), "warm_up": warm_up},
            environment={"CUDA_VISIBLE_DEVICES": "", **dict.fromkeys(VARIABLES, scratch)},
        )
    if errors := {name: each["error"] for name, each in found.items() if "error" in each}:
        raise SystemExit(f"{kind} failed: {errors}")
    return found


def compare(title: str, names: list[str], folder: Path, warm_up: bool) -> None:
    with ThreadPoolExecutor(1) as pool:  # side by side, so that both see the same machine
        inductor = pool.submit(measure, "inductor", names, folder, warm_up)
        cold, warm = (measure("fxfuse", names, folder, warm_up) for _ in range(2))
        theirs = inductor.result()
    if missed := [name for name in names if warm[name]["planning"] or warm[name]["kernels"]]:
        raise SystemExit(f"the second process compiled again: {missed}")
    for side in (theirs, cold, warm):
        side["total"] = {key: sum(side[name][key] for name in names) for key in side[names[0]]}

    def row(name: str) -> dict[str, Any]:
        pair = lambda key, digits=1: f"{cold[name][key]:.{digits}f} / {theirs[name][key]:.{digits}f}"
        return {
            "case": name,
            "Dynamo": pair("dynamo"),
            "AOTAutograd": pair("tracing"),
            "graph to source": pair("planning"),
            "Triton": pair("building"),
            "binaries": pair("kernels", 0),
            "cold": pair("all"),
            "ratio": cold[name]["all"] / theirs[name]["all"],
            "warm": warm[name]["all"],
            "warm / cold": warm[name]["all"] / cold[name]["all"],
        }

    rows = [*map(row, names)]
    show(f"{title}: fxfuse / Inductor", rows + [row("total")] * (len(names) > 1))
    shares = (
        (each["total"]["dynamo"] + each["total"]["tracing"]) / each["total"]["all"] for each in (cold, theirs)
    )
    print(f"Geometric mean of the ratios: {statistics.geometric_mean(each['ratio'] for each in rows):.2f}.")
    print(
        "Dynamo and AOTAutograd, with each one's passes: {:.0%} of fxfuse's, {:.0%} of Inductor's.".format(
            *shares
        )
    )


def growth(folder: Path) -> None:
    times = measure("fxfuse", [f"{kind}:{n}" for kind, counts in GROWTH.items() for n in counts], folder)
    rows = []
    for kind, counts in GROWTH.items():
        small, large = (times[f"{kind}:{n}"] for n in counts)
        change = lambda key, a=small, b=large: f"{a[key]:.1f} to {b[key]:.1f} ({b[key] / a[key]:.1f}x)"
        size = "{:,} to {:,} {}".format(*counts, "layers" if kind == "layers" else "nodes")
        binaries = f"{small['kernels']} to {large['kernels']}"
        rows.append(
            {
                "graph": kind,
                "size": size,
                "graph to source": change("planning"),
                "all": change("all"),
                "binaries": binaries,
            }
        )
    show("Ten times the graph (`deep` and `chain` start from ATen nodes, and build nothing)", rows)


def show(title: str, rows: list[dict[str, Any]]) -> None:
    print(f"\n{title}\n\n{tabulate(rows, 'keys', 'github', floatfmt='.2f')}\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.startup", description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", default=DEFAULT, help="default: the models at their large batch")
    parser.add_argument("--only", choices=["models", "process", "growth"])
    chosen = parser.parse_args()
    try:
        names = select(chosen.cases)
    except ValueError as error:
        parser.error(str(error))
    with tempfile.TemporaryDirectory() as folder:
        if chosen.only in (None, "models"):
            compare("CPU seconds, imports left out", names, Path(folder, "models"), warm_up=True)
        if chosen.only in (None, "process"):
            compare(
                "CPU seconds for a process's first function", [FIRST], Path(folder, "first"), warm_up=False
            )
        if chosen.only in (None, "growth"):
            growth(Path(folder, "growth"))


if __name__ == "__main__":
    main()
