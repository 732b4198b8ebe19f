"""`python -m benchmarks`: each case through `fxfuse.compare`, and a table of fxfuse against Inductor."""

from __future__ import annotations

import gc
import json
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import fxfuse
from benchmarks.cases import CASES, SET_OF
from benchmarks.workers import serve
from fxfuse.options import MODES
from fxfuse.tools.compare import formats
from fxfuse.tools.compare.result import Comparison
from fxfuse.tools.compare.statistics import Estimate
from fxfuse.tools.compare.tables import Table, duration, faults

BUDGET = 0.2  # seconds of steady calls for each arm: hundreds of rounds on a GPU
BOUND_BY_ARITHMETIC = {"box_iou"}  # so these are also timed with numerics="fast"
FAST = "fxfuse fast"


def measure(name: str, device: str, mode: str, warm: bool) -> dict[str, Any]:
    options = MODES[mode] | {"on_error": "raise"}
    arms = {
        "inductor": {"backend": "inductor", "mode": mode},
        "fxfuse": {"backend": "fxfuse", "options": options},
    }
    if name.partition("@")[0] in BOUND_BY_ARITHMETIC:
        arms[FAST] = {"backend": "fxfuse", "options": options | {"numerics": "fast"}}
    gc.collect()
    torch.compiler.reset()  # this process is ours, and Inductor's CUDA graphs keep their memory otherwise
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    case = CASES[name]
    settings = {"backends": arms, "budget": BUDGET, "warm": warm, "plan": False, "progress": False}
    return json.loads(formats.to_json(fxfuse.compare(*case.make(device), backward=case.train, **settings)))


def raised(result: dict[str, Any]) -> bool:
    """After an error, a CUDA context may be past use."""
    return "error" in result or any(arm["error"] for arm in result["arms"])


@dataclass(frozen=True)
class Row:
    case: str
    label: str
    comparison: Comparison

    def speedup(self, over: str = "inductor", gpu: bool = False) -> Estimate | None:
        return self.comparison.speedup(self.label, over, gpu=gpu)

    def gain(self, field: str) -> float | None:
        """Inductor's figure over fxfuse's."""
        theirs, ours = (getattr(self.comparison[label], field) for label in ("inductor", self.label))
        return theirs / ours if theirs and ours and self.speedup() else None

    def share_of_copy_rate(self) -> float | None:
        floor, profile, rate = (
            CASES[self.case].floor(),
            self.comparison[self.label].profile,
            self.comparison.setup.copy_rate,
        )
        return (
            floor / profile.seconds / rate
            if floor and rate and profile and profile.seconds and self.speedup("eager")
            else None
        )

    def launches(self) -> str | None:
        profiles = [self.comparison[label].profile for label in (self.label, "inductor")]
        return "/".join(str(profile.launches) for profile in profiles) if all(profiles) else None


def _value(estimate: Estimate | None) -> float | None:
    return estimate and estimate.value


FIGURES: dict[str, Callable[[Row], Any]] = {
    "over eager": lambda r: r.speedup("eager"),
    "wall": Row.speedup,
    "GPU": lambda r: r.speedup(gpu=True),
    "cold": lambda r: r.gain("cold_seconds"),
    "warm": lambda r: r.gain("warm_seconds"),
    "memory": lambda r: r.gain("peak_bytes"),
}
LEGEND = (
    "wall, GPU, cold, warm and memory are Inductor's figure over fxfuse's: above 1, fxfuse is ahead. "
    "~ marks no difference beyond the noise. launches is fxfuse's/Inductor's. "
    "copy is the floor's bytes over fxfuse's GPU time, as a share of the card's copy rate."
)


def tables(comparisons: dict[str, Comparison]) -> Iterator[Table]:
    groups: dict[str, list[Row]] = {}
    for name, comparison in comparisons.items():
        group = SET_OF[name]
        if group.startswith("models"):
            group += " at batch 1" if CASES[name].batch == 1 else " at a large batch"
        groups.setdefault(group, []).extend(
            Row(name, arm, comparison) for arm in ("fxfuse", FAST) if arm in comparison
        )
    for group, rows in groups.items():
        rows.sort(key=lambda r: _value(r.speedup()) or 0)
        yield Table.of(f"{group}, the worst loss first", rows, {
            "case": lambda r: r.case + r.label.removeprefix("fxfuse"),
            "fxfuse": lambda r: duration(r.comparison[r.label].seconds) if r.speedup("eager") else "FAILED",
            **{header: lambda r, figure=figure: _ratio(figure(r)) for header, figure in FIGURES.items()},
            "launches": Row.launches,
            "copy": lambda r: f"{share:.0%}" if (share := r.share_of_copy_rate()) else None,
        })  # fmt: skip

    def mean(group: str, figure: Callable[[Row], Any]) -> str | None:
        found = [figure(row) for row in groups[group] if row.label != FAST]
        values = [getattr(value, "value", value) for value in found if value]
        counted = "" if len(values) == len(found) else f" ({len(values)} of {len(found)})"
        return f"{statistics.geometric_mean(values):.2f}{counted}" if values else None

    if groups:
        means = {header: lambda g, figure=figure: mean(g, figure) for header, figure in FIGURES.items()}
        count = lambda g: sum(row.label != FAST for row in groups[g])
        yield Table.of(
            "Geometric means, with default numerics", list(groups), {"set": str, "cases": count, **means}
        )


def _ratio(figure: Estimate | float | None) -> str | None:
    if isinstance(figure, Estimate):
        return f"{'~' if figure.verdict == 'no difference' else ''}{figure.value:.2f}"
    return None if figure is None else f"{figure:.2f}"


def problems(comparisons: dict[str, Comparison]) -> list[str]:
    return [f"{name}: {fault}" for name, comparison in comparisons.items() for fault in faults(comparison)]


if __name__ == "__main__":
    serve(measure, restart=raised)
