"""A comparison as text, Markdown, CSV and JSON, and back from JSON."""

import csv
import dataclasses
import io
import json
import os
import re
import typing
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Any

from tabulate import tabulate

from fxfuse.tools.compare import page, tables
from fxfuse.tools.compare.result import Comparison, PlanSummary, Setup
from fxfuse.tools.compare.tables import Outline, Table, printable
from fxfuse.tools.files import write_whole

FORMAT = 1  # of the JSON. It goes up when a field is removed or changes its meaning.
# An older report lacks these fields, and gets their defaults.
ADDED_LATER = {(PlanSummary, "device"), (Setup, "kind")}


class ComparisonReport(Comparison):
    """What `compare` returns: the data, with the means to show and save it."""

    def __repr__(self) -> str:
        return text(self)

    def _repr_html_(self) -> str:
        return page.fragment(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """In the format that the suffix names, among `WRITERS`. A failure leaves an old file whole."""
        write_whole(path, writer_for(path)(self).encode("utf-8", "backslashreplace"))


def text_table(table: Table) -> str:
    return f"{printable(table.title)}\n{_tabulate(table, printable, 'simple')}"


def markdown_table(table: Table) -> str:
    return _tabulate(table, _markdown, "github")


def _tabulate(table: Table, escape: Callable[[str], str], style: str) -> str:
    rows = [[escape(cell) for cell in row] for row in table.rows]
    return tabulate(rows, [escape(cell) for cell in table.headers], style, disable_numparse=True)


def _markdown(text: str) -> str:
    # An underscore between letters is never emphasis.
    special = r"[\\`*\[\]<>|&~#$]|(?<![^\W_])_|_(?![^\W_])|^[-+]|(?<=^\d)[.)](?= )"
    special += r"|:(?=//)|(?<=www)\.|\B@|@(?=\S*\.)"  # these would become links
    return re.sub(special, r"\\\g<0>", printable(text)) if text != "-" else text


def text(comparison: Comparison) -> str:
    return outline_text(tables.outline(comparison))


def markdown(comparison: Comparison) -> str:
    return outline_markdown(tables.outline(comparison))


def outline_text(outline: Outline) -> str:
    header = [(printable(name), printable(value)) for name, value in outline.header]
    setup = tabulate(header, tablefmt="plain", disable_numparse=True)
    parts = [f"{printable(outline.title)}\n{setup}", *map(text_table, outline.tables)]
    parts.append("\n".join(map(printable, [*outline.faults, *outline.notes])))
    return "\n\n".join(parts)


def outline_markdown(outline: Outline) -> str:
    parts = [f"# {_markdown(outline.title)}"]
    parts.append("\n".join(f"- {_markdown(f'{name}: {value}')}" for name, value in outline.header))
    for table in outline.tables:
        parts += [f"## {_markdown(table.title)}", markdown_table(table)]
    remarks = [*outline.faults, *outline.notes]
    return "\n\n".join([*parts, "## Notes", "\n".join(f"- {_markdown(remark)}" for remark in remarks)]) + "\n"


def spreadsheet(comparison: Comparison) -> str:
    return csv_text(csv_rows(comparison))


def csv_rows(comparison: Comparison) -> list[dict[str, Any]]:
    """One row for each arm, in seconds and bytes."""
    setup, rows = comparison.setup, []
    for arm in comparison.arms:
        speedup, (low, high) = comparison.speedup(arm.label), arm.interval or (None, None)
        row = {"label": arm.label, "correct": arm.correct, "error": arm.error}
        row |= {"seconds": arm.seconds, "seconds_low": low, "seconds_high": high, "speedup": arm.speedup}
        for prefix, part, names in [
            ("speedup_", speedup, ["low", "high", "verdict"]),
            ("", arm.agreement, ["output_error", "gradient_error"]),
            ("", arm, ["cold_seconds", "warm_seconds", "peak_bytes"]),
            ("gpu_", arm.profile, ["seconds", "launches"]),
            ("plan_", arm.plan, ["launches", "bytes_moved", "peak_bytes"]),
            ("", arm, ["settings"]),
            ("", setup, ["subject", "backward", "device", "hardware", "copy_rate", "least_bytes"]),
        ]:
            row |= {prefix + name: getattr(part, name, None) for name in names}
        rows.append(row)
    return rows


def csv_text(rows: list[dict[str, Any]]) -> str:
    rows = [{_inert(name): _inert(value) for name, value in row.items()} for row in rows]
    out = io.StringIO()
    writer = csv.DictWriter(out, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def _inert(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and re.match(r"[\t\r\n]|\s*[=+\-@]", value) else value


def to_json(comparison: Comparison) -> str:
    return json_text(json_fields(comparison))


def json_fields(comparison: Comparison) -> dict[str, Any]:
    data = dataclasses.asdict(comparison)
    for arm, fields in zip(comparison.arms, data["arms"]):
        fields |= {"correct": arm.correct, "seconds": arm.seconds, "interval": arm.interval}
    return data


def json_text(fields: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT, **fields}, indent=1, allow_nan=False) + "\n"


def load(path: str | os.PathLike[str]) -> ComparisonReport:
    return load_as(ComparisonReport, path, "fxfuse compare")


def load_as(kind: type, path: str | os.PathLike[str], maker: str) -> Any:
    try:
        data = json.loads(Path(path).read_bytes())  # from bytes, json finds the encoding and skips a BOM
        if data["format"] != FORMAT:
            raise ValueError(f"it has format {data['format']!r}, and this version reads {FORMAT}")
        if kind is ComparisonReport and "points" in data:
            raise ValueError("it is a sweep's, and this run is no sweep")
        return _decode(kind, data)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is not a JSON report from {maker}: {reason}") from error


def _decode(kind: Any, data: Any) -> Any:
    origin, parameters = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any:
        return data
    if origin is UnionType:
        return None if data is None else _decode(parameters[0], data)
    if dataclasses.is_dataclass(kind):
        fields = typing.get_type_hints(kind)
        present = [name for name in fields if name in data or (kind, name) not in ADDED_LATER]
        return origin(**{name: _decode(fields[name], data[name]) for name in present})
    if not issubclass(type(data), int | float if origin is float else origin):
        raise TypeError(f"expected {origin.__name__}, found {type(data).__name__}")
    return [_decode(parameters[0], item) for item in data] if origin is list else data


WRITERS = {".html": page.document, ".json": to_json, ".md": markdown, ".csv": spreadsheet}


def writer_for(path: str | os.PathLike[str], writers: dict[str, Any] = WRITERS) -> Callable[[Any], str]:
    suffix = Path(path).suffix.lower()
    if suffix not in writers:
        raise ValueError(f"can't tell the format of {os.fspath(path)!r}: end it in {', '.join(writers)}")
    return writers[suffix]
