"""A sweep in each of the formats: speedup against size."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from fxfuse.tools.compare import formats, page, tables
from fxfuse.tools.compare.result import EAGER, Sweep
from fxfuse.tools.compare.tables import Outline, Table
from fxfuse.tools.files import write_whole


class SweepReport(Sweep):
    """What `sweep` returns: the data, with the means to show and save it."""

    def __repr__(self) -> str:
        return formats.outline_text(outline(self))

    def _repr_html_(self) -> str:
        return page.outline_fragment(outline(self))

    def save(self, path: str | os.PathLike[str]) -> None:
        """In the format that the suffix names, among `WRITERS`. A failure leaves an old file whole."""
        write_whole(path, formats.writer_for(path, WRITERS)(self).encode("utf-8", "backslashreplace"))


def outline(sweep: Sweep) -> Outline:
    parts = {label: tables.outline(comparison) for label, comparison in sweep.labelled().items()}
    where, first = next(iter(parts.items()))
    header = [(f"{name} at {where}" if name == "Inputs" else name, value) for name, value in first.header]
    faults = [f"{label}: {fault}" for label, part in parts.items() for fault in part.faults]
    remarks = {label: tables.remarks(comparison) for label, comparison in sweep.labelled().items()}
    shared = [note for note in remarks[where] if all(note in each for each in remarks.values())]
    own = [f"{label}: {note}" for label, each in remarks.items() for note in each if note not in shared]
    notes = [*shared, *own, tables.method(sweep.labelled().values())]
    shown = [_speedups(sweep, gpu) for gpu in _clocks(sweep)]
    return Outline(f"{first.title}, by {sweep.parameter}", header, sweep.failures() + faults, shown, notes)


def _clocks(sweep: Sweep) -> list[bool]:
    """Whether each is the GPU's."""
    return [False, True] if any(sweep[value][EAGER].profile for value in sweep) else [False]


def _speedups(sweep: Sweep, gpu: bool) -> Table:
    def eagers_time(value: Any) -> str | None:
        timed: Any = sweep[value][EAGER].profile if gpu else sweep[value][EAGER]
        return timed and tables.duration(timed.seconds)

    def speedup(label: str, value: Any) -> str:
        arm = sweep[value][label]
        text = tables.speedup_text(sweep[value].speedup(label, gpu=gpu))
        return text or ("-" if arm.correct else tables.status(arm))

    columns: dict[str, Callable[[Any], Any]] = {sweep.parameter: str, "eager's time": eagers_time}
    for label in sweep[next(iter(sweep))]:
        if label != EAGER:
            columns[f"speedup of {label}"] = partial(speedup, label)
    return Table.of(f"{'GPU' if gpu else 'Wall'} time of a call", list(sweep), columns)


def document(sweep: Sweep) -> str:
    from fxfuse.tools.compare import charts  # matplotlib takes a second to load

    name = lambda gpu: f"Speedup in {'GPU' if gpu else 'wall'} time, by {sweep.parameter}"
    figures = {name(gpu): charts.speedups_by_size(sweep, gpu) for gpu in _clocks(sweep)}
    return page.outline_document(outline(sweep), figures, sweep[next(iter(sweep))].setup.date)


def markdown(sweep: Sweep) -> str:
    return formats.outline_markdown(outline(sweep))


def spreadsheet(sweep: Sweep) -> str:
    place = lambda value: {"parameter": sweep.parameter, "value": _plain(value)}
    return formats.csv_text([place(value) | row for value in sweep for row in formats.csv_rows(sweep[value])])


def to_json(sweep: Sweep) -> str:
    points = [
        {
            "value": _plain(p.value),
            "comparison": p.comparison and formats.json_fields(p.comparison),
            "error": p.error,
        }
        for p in sweep.points
    ]
    return formats.json_text({"parameter": sweep.parameter, "points": points})


def _plain(value: Any) -> Any:
    """What JSON has no form for, such as a dtype, is saved as its text."""
    is_number = isinstance(value, int | float) and math.isfinite(value)
    return value if is_number or value is None else str(value)


def load(path: str | os.PathLike[str]) -> SweepReport:
    return formats.load_as(SweepReport, path, "fxfuse compare --sweep")


WRITERS = {".html": document, ".json": to_json, ".md": markdown, ".csv": spreadsheet}
