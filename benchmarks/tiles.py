"""Times each launch's default tile against others on a GPU, and prints where the default loses most.

python -m benchmarks.tiles [CASE ...] [--minutes N] [-o FOLDER]
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks import workers
from benchmarks.cases import select
from fxfuse.tools.compare.formats import text_table
from fxfuse.tools.compare.tables import Table, clipped, duration

MINUTES = 7.0  # which leaves time for the imports and the table, within 8
MOST_SECONDS = 120  # for one case
SHOWN = 40  # launches, so that the table fits a remote command's output


@dataclass(frozen=True)
class Row:
    case: str
    kernel: str
    default: str
    seconds: dict[str, float]  # for each tile

    @property
    def best(self) -> str:
        return min(self.seconds, key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.seconds[self.default] / self.seconds[self.best]


def report(results: dict[str, dict], names: list[str]) -> str:
    rows = [Row(name, **launch) for name, result in results.items() for launch in result.get("launches", ())]
    rows.sort(key=lambda row: row.ratio, reverse=True)
    table = Table.of("The default tile's worst losses", rows[:SHOWN], {
        "case": lambda row: row.case,
        "kernel": lambda row: row.kernel,
        "default": lambda row: row.default,
        "time": lambda row: duration(row.seconds[row.default]),
        "best": lambda row: row.best,
        "ratio": lambda row: f"{row.ratio:.2f}",
        "tried": lambda row: len(row.seconds),
    })  # fmt: skip
    remarks = [f"{name}: {result['error']}" for name, result in results.items() if "error" in result]
    if left := [name for name in names if name not in results]:
        remarks.append(f"{len(left)} cases were not reached: {' '.join(left)}")
    if rows:
        mean = statistics.geometric_mean(row.ratio for row in rows)
        remarks.append(f"Over {len(rows)} launches the default takes {mean:.2f}x the best tile's time.")
    return "\n".join([text_table(table), "", *(clipped(remark, 600) for remark in remarks)])


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.tiles", description=__doc__.split("\n")[0])
    parser.add_argument("cases", nargs="*", default=["workloads"], help="names, patterns or sets")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="stop then, and print what is done")
    parser.add_argument("-o", "--output", type=Path, help="a folder for the results; those in it are kept")
    given = parser.parse_args()
    try:
        names = select(given.cases)
    except ValueError as error:
        parser.error(str(error))
    if not torch.cuda.is_available():
        parser.error("there is no GPU")
    with tempfile.TemporaryDirectory() as scratch:
        files = {name: Path(given.output or scratch) / f"{name}.tiles.json" for name in names}
        deadline = time.monotonic() + 60 * given.minutes
        results = workers.run("benchmarks.tiles_worker", files, deadline=deadline, most_seconds=MOST_SECONDS)
    print(report(results, names))
    return int(not results or any("error" in result for result in results.values()))


if __name__ == "__main__":
    raise SystemExit(main())
