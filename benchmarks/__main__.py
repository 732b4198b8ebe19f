"""The command line. docs/performance.md has the method and the current figures."""

from __future__ import annotations

import argparse
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from benchmarks import cpu, plan, timed, workers
from benchmarks.cases import SETS, select
from fxfuse.options import MODES
from fxfuse.tools.compare import formats
from fxfuse.tools.compare.meters import Cpu
from fxfuse.tools.compare.tables import Table, clipped, header

MINUTES = 7.0  # which leaves time for the imports and the table, within 8
MOST_SECONDS = 150  # for one case; Inductor's slowest takes about half of that
# Each set is there even if time runs out, and the two optimizers, which compile slowest, come last.
FIRST_MODELS = ["llama_b1", "resnet_b128"]
DEFAULT = [
    *(name for name in select(["ceiling", "headroom"]) if "adamw" not in name),
    *FIRST_MODELS,
    "adamw_loop",
    "adamw_foreach",
]
USUAL = {"cuda": [*DEFAULT, "other", "models"], "cpu": list(cpu.SETS)}


def main(argv: Sequence[str]) -> int:
    planning = list(argv[:1]) == ["plan"]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks" + " plan" * planning,
        description="Count fxfuse's launches and bytes for an H100, beside Inductor's. This needs no GPU."
        if planning
        else "Time fxfuse against eager and Inductor, on the GPU if there is one.",
    )
    parser.add_argument(
        "cases", nargs="*", help=f"names, patterns such as 'layernorm*', or sets: {', '.join(SETS)}"
    )
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    if planning:
        parser.add_argument("--quick", action="store_true", help="leave Inductor out")
        parser.add_argument("--fresh", action="store_true", help="make Inductor's plans anew, and time them")
        parser.add_argument(
            "--update", action="store_true", help="write these cases' figures to the baseline"
        )
        parser.add_argument(
            "--baseline", type=Path, default=plan.BASELINE, help="fail if a plan is worse than here"
        )
    else:
        parser.add_argument("--mode", choices=[mode for mode in MODES if mode != "lite"], default="default")
        parser.add_argument(
            "--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu"
        )
        parser.add_argument("--threads", type=int, help="on the CPU; by default, as many as torch takes")
        parser.add_argument("--warm", action="store_true", help="also time a start from a filled cache")
        parser.add_argument(
            "--minutes", type=float, default=MINUTES, help="stop then, and print what is done"
        )
        parser.add_argument(
            "-o", "--output", type=Path, help="a folder for the JSON reports; those in it are kept"
        )
    given = parser.parse_intermixed_args(argv[planning:])
    try:
        names = select(given.cases or (["workloads"] if planning else USUAL[given.device]))
        if planning and not given.update:
            plan.read_baseline(given.baseline)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {clipped(str(error), 300)}\n")
    if planning:
        return _plan(names, given)
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.exit(2, f"{parser.prog}: there is no GPU. Try `plan`, or `--device cpu`\n")
    with tempfile.TemporaryDirectory() as scratch:
        return _time(names, given, given.output or Path(scratch), scratch)


def _plan(names: list[str], given: argparse.Namespace) -> int:
    rows = plan.rows_for(names, quick=given.quick, fresh=given.fresh)
    if given.update:
        plan.write_baseline(given.baseline, rows)
    remarks = [f"Plans for an H100, with torch {torch.__version__}. Compile times: {Cpu().hardware()}."]
    remarks.append("Traffic is bytes over the floor, where there is one. A target is launches, traffic.")
    remarks += [
        f"{row.name}: no plan from Inductor: {row.theirs['error']}" for row in rows if "error" in row.theirs
    ]
    _print(remarks, plan.tables(rows, brief=given.markdown), given.markdown)
    failures = list(plan.failures(rows, plan.read_baseline(given.baseline)))
    print(
        *(clipped(failure, 300) for failure in failures), sep="\n", end="\n" * bool(failures), file=sys.stderr
    )
    return int(bool(failures))


def _time(names: list[str], given: argparse.Namespace, folder: Path, scratch: str) -> int:
    device = f"{given.device}{given.threads or ''}"
    files = {name: folder / f"{name}.{device}.{given.mode}.json" for name in names}
    threads = {"OMP_NUM_THREADS": str(given.threads)} if given.threads else {}
    results = workers.run(
        "benchmarks.timed",
        files,
        settings={"device": given.device, "mode": given.mode, "warm": given.warm},
        environment={"TMPDIR": scratch, **threads},  # a child that is stopped can't remove its private caches
        deadline=time.monotonic() + 60 * given.minutes,
        most_seconds=max(MOST_SECONDS, 60 * given.minutes / 3),
    )
    errors = [f"{name}: {result['error']}" for name, result in results.items() if "error" in result]
    comparisons = {
        name: formats.load(files[name]) for name, result in results.items() if "error" not in result
    }
    remarks = [
        f"{name}: {value}" for first in list(comparisons.values())[:1] for name, value in header(first)[:2]
    ]
    remarks += [f"Mode: {given.mode}. {timed.LEGEND}", *errors, *timed.problems(comparisons)]
    if left := [name for name in names if name not in results]:
        remarks.append(f"{len(left)} cases were not reached in {given.minutes:g} minutes: {' '.join(left)}")
    _print(remarks, timed.tables(comparisons), given.markdown)
    ours = [arm for comparison in comparisons.values() for arm in comparison.arms if arm.label != "inductor"]
    return int(bool(errors) or not ours or not all(arm.correct for arm in ours))


def _print(remarks: list[str], tables: Iterable[Table], markdown: bool) -> None:
    parts = [("\n\n" if markdown else "\n").join(clipped(remark, 1500) for remark in remarks)]
    for table in tables:
        parts.append(
            f"### {table.title}\n\n{formats.markdown_table(table)}" if markdown else formats.text_table(table)
        )
    print(*parts, sep="\n\n", flush=True)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
