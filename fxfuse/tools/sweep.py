"""`fxfuse.sweep`: one comparison for each value of a parameter, such as the batch size."""

import gc
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fxfuse.tools.compare import arms
from fxfuse.tools.compare.compare import compare
from fxfuse.tools.compare.result import Point
from fxfuse.tools.compare.sweep_formats import SweepReport
from fxfuse.tools.compare.tables import NOTE_WIDTH, clipped
from fxfuse.tools.compare.timing import cause
from fxfuse.tools.loading import check_keywords, invocation


def sweep(
    make: Callable[..., Any],
    parameter: str,
    values: Iterable[Any],
    *,
    fixed: Mapping[str, Any] | None = None,
    **settings: Any,
) -> SweepReport:
    """Compare the `(model, args)` that `make(**fixed, parameter=value)` returns, for each value.

    `settings` are those of `compare`. A value that can't be run, as for want of memory, is reported and
    the others go on. If none can, the last one's error is raised.
    """
    values, name = list(values), getattr(make, "__name__", "the function")
    if not values or any(values.count(value) > 1 for value in values):
        raise ValueError(f"a sweep needs values of {parameter}, and each only once, not {values}")
    check_keywords(make, {**(fixed or {}), parameter: values[0]}, name)
    if "backends" in settings:  # which may be an iterator
        settings["backends"] = arms.parse(settings["backends"])
    points: list[Point] = []
    program: Any
    for value in values:
        try:
            program = invocation(make, {**(fixed or {}), parameter: value}, name)
            points.append(Point(value, compare(*program, **settings), None))
        except Exception as error:
            if len(points) == len(values) - 1 and all(point.error for point in points):
                raise
            points.append(Point(value, None, clipped(cause(error), NOTE_WIDTH)))
        program = None
        gc.collect()  # or two sizes would be in memory at once
    return SweepReport(parameter, points)
