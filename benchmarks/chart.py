"""Draws fxfuse's measured speed beside Inductor's, from the reports that `python -m benchmarks -o` saved.

    python -m benchmarks.chart results docs/speed.svg [CASES]

It times nothing. Each report in the default mode is a dot, and each kind of case a row.
"""

from __future__ import annotations

import argparse
import random
import statistics
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from benchmarks.cases import CASES, SET_OF, select
from benchmarks.timed import Row
from fxfuse.tools.compare import formats
from fxfuse.tools.compare.charts import STYLE

# A row's label, by the name of its sets without their dtype. Any other set goes by its own name.
LABELS = {
    "cache": "Memory-bound, 1 to 8 MB",
    "memory": "Memory-bound, 64 MB and more",
    "models": "Whole models",
    "host": "Many small calls",
    "algebra": "Work that a rule removes",
    "decoding": "Quantised decoding",
}
PANELS: dict[str, Callable[[Row], Any]] = {
    "Speed of a call": lambda row: row.speedup().value,
    "Speed to the first result": lambda row: row.gain("cold_seconds"),
}
# Each has a contrast above 4 against both white and GitHub's dark page, so the chart needs no background.
INK, BLUE = "#747c87", "#1f7fd1"
PAGE_STYLE: Any = {
    **dict.fromkeys(["text.color", "axes.edgecolor", "xtick.color", "ytick.color"], INK),
    "axes.spines.left": False,
    "ytick.left": False,
    "font.size": 11,
    "svg.hashsalt": "fxfuse",  # so that the same reports give the same file
}
SCATTER = 0.2  # of the space between rows, to either side


def read(folder: Path, names: Sequence[str]) -> dict[str, list[Row]]:
    """The reports under each label. One with no speedup is an error, as leaving it out would flatter."""
    rows: dict[str, list[Row]] = {label: [] for label in LABELS.values()}
    for file in sorted(folder.glob("*.default.json")):
        if (name := file.name.partition(".")[0]) in names:
            row = Row(name, "fxfuse", formats.load(file))
            if not row.speedup():
                raise ValueError(f"an arm failed in {file}: time it again, or name the cases to draw")
            rows.setdefault(LABELS.get(SET_OF[name].rstrip("0123456789"), SET_OF[name]), []).append(row)
    if not any(rows.values()):
        raise ValueError(f"{folder} has no report of these cases")
    return {label: found for label, found in rows.items() if found}


def caption(rows: list[Row]) -> str:
    setups = [row.comparison.setup for row in rows]
    machines = {
        (each.hardware.partition(", ")[0], each.versions["torch"].partition("+")[0]) for each in setups
    }
    if len(machines) > 1:
        raise ValueError(f"the reports differ in their hardware or their torch: {sorted(machines)}")
    ((hardware, version),) = machines
    device = "GPU" if setups[0].device == "cuda" else "CPU"
    sizes = [each.hardware.partition(", ")[2].partition(" ") for each in setups]  # "2 threads", or "80 GiB"
    size = f"{' and '.join(sorted({count for count, _, _ in sizes}))} {sizes[0][2]}"
    return (
        "Inductor's time over fxfuse's. A dot is one timed case, and the bar is their geometric mean.\n"
        f"{device}: {hardware}, {size}; torch {version}; default options for both."
    )


def draw(groups: dict[str, list[Row]], path: Path) -> None:
    with matplotlib.style.context(["default", STYLE, PAGE_STYLE]):
        figure = Figure(figsize=(9.5, 1.5 + 0.5 * len(groups)), layout="constrained")
        panels = figure.subplots(1, len(PANELS), sharey=True, width_ratios=[3, 2])
        for axes, (title, figure_of) in zip(panels, PANELS.items()):
            _panel(axes, title, [list(map(figure_of, rows)) for rows in groups.values()])
        panels[0].set_yticks(range(len(groups)), list(groups))
        panels[0].set_ylim(len(groups) - 0.5, -0.9)
        text = caption([row for rows in groups.values() for row in rows])
        figure.supxlabel(text, fontsize=10)
        figure.savefig(path, transparent=True, bbox_inches="tight", metadata={"Date": None})


def _panel(axes: Any, title: str, rows: list[list[float]]) -> None:
    jitter = random.Random(0)
    for y, gains in enumerate(rows):
        mean = statistics.geometric_mean(gains)
        heights = [y + jitter.uniform(-SCATTER, SCATTER) for _ in gains]
        axes.barh(y, mean - 1, left=1, height=0.6, color=BLUE, alpha=0.3)
        axes.scatter(gains, heights, s=12, color=BLUE, alpha=0.8, linewidths=0)
        label = f" {mean:#.3g}".rstrip(".") + "x"
        axes.text(1, y, label, transform=axes.get_yaxis_transform(), va="center", color=BLUE, weight="bold")
    axes.axvline(1, color=INK, linewidth=1)
    axes.annotate("Inductor", (1, -0.65), (4, 0), textcoords="offset points", va="center", fontsize=10)
    every = [1, *(gain for gains in rows for gain in gains)]
    axes.set(title=title, xscale="log", xlim=(min(every) / 1.2, max(every) * 1.2))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(lambda x, _: f"{x:g}x")


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.chart", description=__doc__.splitlines()[0])
    parser.add_argument("reports", type=Path, help="the folder of a finished run")
    parser.add_argument("chart", type=Path, help="an .svg file")
    parser.add_argument("cases", nargs="*", help="names, patterns or sets; by default, all that are there")
    given = parser.parse_args(argv)
    try:
        groups = read(given.reports, select(given.cases) if given.cases else list(CASES))
        draw(groups, given.chart)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    for label, rows in groups.items():
        print(f"{label}: {len(rows)} reports")


if __name__ == "__main__":
    main(sys.argv[1:])
