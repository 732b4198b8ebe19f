"""The words and tables of a comparison. Every cell is plain text: the formats escape it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from fxfuse.tools.compare.result import BOTH_WAYS, EAGER, INFERENCE, Arm, Comparison
from fxfuse.tools.compare.statistics import CONFIDENCE, SMALLEST_DIFFERENCE, Estimate, median

MOST_INPUTS = 8
MOST_KERNELS = 12
NAME_WIDTH = 90  # C++ kernels' names run to thousands of characters
NOTE_WIDTH = 400


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]

    @staticmethod
    def of(title: str, items: Sequence[Any], columns: dict[str, Callable[[Any], Any]]) -> Table:
        """Cells that are None show as a dash, and a column of nothing else is left out."""
        cells = {header: [cell(item) for item in items] for header, cell in columns.items()}
        kept = {header: column for header, column in cells.items() if any(c is not None for c in column)}
        rows = [["-" if cell is None else str(cell) for cell in row] for row in zip(*kept.values())]
        return Table(title, list(kept), rows)


@dataclass(frozen=True)
class Outline:
    """All the words of a report, in the order in which a format shows them."""

    title: str
    header: list[tuple[str, str]]
    faults: list[str]
    tables: list[Table]
    notes: list[str]


def outline(comparison: Comparison) -> Outline:
    shown = [*summary(comparison), *kernel_times(comparison)]
    return Outline(title(comparison), header(comparison), faults(comparison), shown, notes(comparison))


def duration(seconds: float | None) -> str | None:
    return _scaled(seconds, {"s": 1, "ms": 1e-3, "us": 1e-6})


def size(nbytes: float | None) -> str | None:
    return _scaled(nbytes, {"TB": 1e12, "GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1})


def _scaled(value: float | None, units: dict[str, float]) -> str | None:
    if value is None:
        return None
    value = float(f"{value:.3g}")
    unit = next((unit for unit, scale in units.items() if value >= scale), list(units)[-1])
    return f"{value / units[unit]:g} {unit}"


def speedup_text(speedup: Estimate | None) -> str | None:
    if speedup is None:
        return None
    interval = f"({speedup.low:.2f} to {speedup.high:.2f})"
    if speedup.verdict == "no difference":
        return f"no difference {interval}"
    return f"{speedup.value:.2f}x {interval}" + (" slower" if speedup.verdict == "slower" else "")


def status(arm: Arm) -> str:
    return "correct" if arm.correct else "WRONG" if arm.wrong else "FAILED"


def rival(comparison: Comparison) -> str | None:
    """The arm that the other compiled ones are also measured against: the first that is correct."""
    compiled = [arm.label for arm in comparison.arms if arm.label != EAGER and arm.correct]
    return compiled[0] if len(compiled) > 1 else None


def title(comparison: Comparison) -> str:
    setup = comparison.setup
    return f"{setup.subject}, {setup.kind or (BOTH_WAYS if setup.backward else INFERENCE)}"


def header(comparison: Comparison) -> list[tuple[str, str]]:
    setup = comparison.setup
    inputs, more = setup.inputs[:MOST_INPUTS], setup.inputs[MOST_INPUTS:]
    device = f"{'GPU' if setup.device == 'cuda' else 'CPU'}: {setup.hardware}"
    return [
        ("Timed on", device + (f", which copies {size(setup.copy_rate)}/s" if setup.copy_rate else "")),
        ("Versions", ", ".join(f"{name} {version}" for name, version in setup.versions.items())),
        ("Inputs", "; ".join(inputs) + (f"; and {len(more)} more" if more else "") or "none"),
        *((arm.label, f"torch.compile({arm.settings})") for arm in comparison.arms if arm.label != EAGER),
    ]


def summary(comparison: Comparison) -> list[Table]:
    """The tables that compare the arms."""
    arms, setup, other = comparison.arms, comparison.setup, rival(comparison)
    error = lambda value: None if value is None else f"{value:.1e}"

    def speedups(gpu: bool) -> dict[str, Callable[[Arm], Any]]:
        def over(base: str, arm: Arm) -> str | None:
            is_compared = arm.label not in (base, EAGER)
            return speedup_text(comparison.speedup(arm.label, base, gpu=gpu)) if is_compared else None

        return {f"speedup over {base}": partial(over, base) for base in (EAGER, other) if base is not None}

    def bandwidth(arm: Arm) -> str | None:
        if not (arm.profile and arm.profile.seconds and setup.copy_rate and arm.correct):
            return None
        rate = setup.least_bytes / arm.profile.seconds
        return f"{size(rate)}/s, {rate / setup.copy_rate:.0%} of copy"

    label: dict[str, Callable[[Any], Any]] = {"arm": lambda a: a.label}
    interpreted = [arm for arm in arms if arm.interpreted]
    tables = [
        Table.of("Wall time of a call", arms, label | {
            "result": status,
            "median": lambda a: _median(a.samples),
            **speedups(gpu=False),
        }),
        Table.of("GPU time of a call", [a for a in arms if a.profile], label | {
            "median": lambda a: _median(a.profile.samples),
            **speedups(gpu=True),
            "launches": lambda a: a.profile.launches,
            "useful bandwidth": bandwidth,
        }),
        Table.of("Accuracy (error against float64), first result and memory", arms, label | {
            "against eager": lambda a: a.agreement.detail if a.correct and a.label != EAGER else None,
            "output error": lambda a: a.agreement and error(a.agreement.output_error),
            "gradient error": lambda a: a.agreement and error(a.agreement.gradient_error),
            "cold start": lambda a: duration(a.cold_seconds),
            "warm start": lambda a: duration(a.warm_seconds),
            "peak memory": lambda a: size(a.peak_bytes),
        }),
        Table.of("fxfuse's plan (counted, not measured)", [a for a in arms if a.plan], label | {
            "for": lambda a: "a GPU" if a.plan.device == "cuda" else "this CPU",
            "kernels": lambda a: sum(step.source is not None for step in a.plan.steps),
            "eager calls": lambda a: sum(step.source is None for step in a.plan.steps),
            "bytes moved": lambda a: size(a.plan.bytes_moved),
            "peak memory": lambda a: size(a.plan.peak_bytes),
            "rewrites": lambda a: _counted(a.plan.rewrites),
        }),
        Table.of("Generated kernels, run in Triton's interpreter", interpreted, label | {
            "launches": lambda a: a.interpreted.launches,
            "against eager": lambda a: a.interpreted.agreement.detail if a.correct else "WRONG",
            "output error": lambda a: error(a.interpreted.agreement.output_error),
            "gradient error": lambda a: error(a.interpreted.agreement.gradient_error),
        }),
    ]  # fmt: skip
    return [table for table in tables if table.rows]


def kernel_times(comparison: Comparison) -> list[Table]:
    tables = []
    for arm in comparison.arms:
        if arm.profile and (kernels := arm.profile.kernels):
            which = f", the top {MOST_KERNELS} of {len(kernels)}" if len(kernels) > MOST_KERNELS else ""
            columns: dict[str, Callable[[Any], Any]] = {
                "kernel": lambda k: clipped(k.name, NAME_WIDTH),
                "launches": lambda k: f"{k.launches:g}",
                "time": lambda k: duration(k.seconds),
            }
            heading = f"{arm.label}: GPU time by kernel{which}"
            tables.append(Table.of(heading, kernels[:MOST_KERNELS], columns))
    return tables


def faults(comparison: Comparison) -> list[str]:
    def fault(arm: Arm, error: str) -> str:
        if error.startswith("InvalidCxxCompiler"):  # whose own words name only a private setting
            error = "on a CPU, Inductor needs a C++ compiler and found none. Install g++, or name one in CXX"
        return f"{arm.label} {'is wrong' if arm.wrong else 'failed'}: {clipped(error, NOTE_WIDTH)}"

    return [fault(arm, arm.error) for arm in comparison.arms if arm.error]


def notes(comparison: Comparison) -> list[str]:
    return [*remarks(comparison), method([comparison])]


def remarks(comparison: Comparison) -> list[str]:
    setup = comparison.setup
    found = [f"{arm.label}: {clipped(note, NOTE_WIDTH)}" for arm in comparison.arms for note in arm.notes]
    found += [clipped(note, NOTE_WIDTH) for note in setup.notes]
    if setup.device == "cpu":
        found.append("These are CPU times, and say nothing of speed on a GPU.")
    return found


def method(comparisons: Iterable[Comparison]) -> str:
    counts = [len(comparison[EAGER].samples) for comparison in comparisons]
    rounds = " to ".join(map(str, sorted({min(counts), max(counts)})))
    return (
        f"Intervals are {CONFIDENCE:.0%}, from {rounds} interleaved rounds. "
        f"A speedup whose interval comes within {SMALLEST_DIFFERENCE - 1:.0%} of 1 is no difference."
    )


def _counted(names: list[str]) -> str | None:
    return clipped(", ".join(f"{name} ({n})" for name, n in Counter(names).most_common()), NAME_WIDTH) or None


def _median(samples: list[float]) -> str | None:
    if not samples:
        return None
    time = median(samples)
    return f"{duration(time.value)} ({duration(time.low)} to {duration(time.high)})"


def clipped(text: str, width: int) -> str:
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 3] + "..."


def printable(text: str) -> str:
    """With newlines and terminal escapes written out, so that a label can't break a line or recolour it."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
