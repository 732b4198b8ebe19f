"""A comparison as HTML: one file with no scripts and no links to anything else."""

import base64
from collections import Counter
from typing import Any

import jinja2

from fxfuse.tools.compare import tables
from fxfuse.tools.compare.result import Arm, Comparison, PlannedStep

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("fxfuse.tools.compare", "templates"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {"size": tables.size, "duration": tables.duration}
_TEMPLATES.filters["image"] = lambda svg: "data:image/svg+xml;base64," + base64.b64encode(svg).decode()


def fragment(comparison: Comparison) -> str:
    """The tables alone, for a notebook."""
    return outline_fragment(tables.outline(comparison))


def outline_fragment(outline: tables.Outline) -> str:
    return _TEMPLATES.get_template("summary.html.jinja").render(outline=outline, figures={})


def outline_document(outline: tables.Outline, figures: dict[str, bytes], date: str, **details: Any) -> str:
    context = {"outline": outline, "figures": figures, "date": date, "comparison": None} | details
    return _TEMPLATES.get_template("page.html.jinja").render(context)


def document(comparison: Comparison) -> str:
    from fxfuse.tools.compare import charts  # matplotlib takes a second to load

    figures = {"Speedup in wall time": charts.speedups(comparison, gpu=False)}
    if any(arm.profile for arm in comparison.arms):
        figures["Speedup in GPU time"] = charts.speedups(comparison, gpu=True)
    figures["Time to the first result"] = charts.starts(comparison)
    figures["Peak memory"] = charts.memory(comparison)
    details = {
        "tables": tables,
        "comparison": comparison,
        "buffers": charts.buffers,
        "distinct": _distinct_steps,
    }
    return outline_document(tables.outline(comparison), figures, comparison.setup.date, **details)


def _distinct_steps(arm: Arm) -> list[dict[str, Any]]:
    """Repeated layers are shown once, with a count, and the most traffic comes first."""
    assert arm.plan
    groups: dict[Any, list[PlannedStep]] = {}
    for step in arm.plan.steps:
        groups.setdefault((step.name, step.source, step.reason), []).append(step)
    times = {kernel.name: kernel.seconds for kernel in arm.profile.kernels} if arm.profile else {}
    names = Counter(name for name, _, _ in groups)  # the profiler can't tell two kernels of one name apart
    found: list[dict[str, Any]] = [
        {
            "step": steps[0],
            "count": len(steps),
            "bytes": sum(step.bytes_moved for step in steps),
            "lines": list(dict.fromkeys(line for step in steps for line in step.lines)),
            "seconds": times.get(name) if names[name] == 1 else None,
        }
        for (name, _, _), steps in groups.items()
    ]
    return sorted(found, key=lambda entry: -entry["bytes"])
