"""Describes the machine, the program and fxfuse's plan for it, as data for a report."""

import datetime
import importlib.metadata
import platform
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

import fxfuse
from fxfuse.frontend.rewrite.guards import describe
from fxfuse.options import Options
from fxfuse.tools.compare.meters import Cpu
from fxfuse.tools.compare.result import PlannedBuffer, PlannedStep, PlanSummary, Setup, Timeline
from fxfuse.tools.compare.subject import Observation, Subject
from fxfuse.tools.reach import reach


def setup(subject: Subject, eager: Observation, meter: Cpu, notes: list[str]) -> Setup:
    state = subject.state()
    inputs = [
        f"{path}: {_describe(value)}"
        for path, value, _ in reach({"args": subject.args, "kwargs": subject.kwargs})
        if isinstance(value, Tensor) or (isinstance(value, int | float | str) and "." not in path)
    ]
    if weights := [x for name, x in state.items() if not name.startswith(("args[", "kwargs["))]:
        dtypes = ", ".join(sorted({_dtype(x) for x in weights}))
        inputs.append(f"model: {sum(x.numel() for x in weights):,} elements of {dtypes}")
    least = _nbytes(state.values()) + _nbytes(eager.items().values())
    if subject.backward:  # which reads a gradient for each output
        least += _nbytes(value for name, value in eager.outputs.items() if name not in state)
    versions = {"fxfuse": fxfuse.__version__, "torch": str(torch.__version__)}
    for triton in importlib.metadata.distributions(name="triton"):
        versions["triton"] = triton.version
    return Setup(
        subject=getattr(subject.fn, "__name__", type(subject.fn).__name__),
        inputs=inputs,
        backward=subject.backward,
        device=meter.device.type,
        hardware=meter.hardware(),
        versions=versions | {"python": platform.python_version()},
        date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        least_bytes=least,
        copy_rate=meter.copy_rate(),
        notes=notes,
        kind=subject.kind,
    )


def plan(subject: Subject, options: Options, meter: Cpu) -> PlanSummary:
    """The one that was timed. The interpreter runs a GPU's."""
    target: Any = "cpu" if meter.device.type == "cpu" and not options.interpret else "cuda"
    call = subject.fn, subject.args, subject.kwargs
    report = fxfuse.explain(*call, backward=subject.needs_grad, options=options, target=target)
    steps = [
        PlannedStep(k.name, int(k.bytes_moved), list(k.lines), [*map(str, k.ops)], k.source, None)
        for k in report.kernels
    ]
    steps += [
        PlannedStep(str(c.op), int(c.bytes_moved), list(c.lines), [], None, c.reason)
        for c in report.eager_calls
    ]
    buffer = lambda a: PlannedBuffer(a.name, int(a.nbytes), a.first, a.last, a.offset)
    timelines = [Timeline(p.name, len(p.commands), [*map(buffer, p.allocations)]) for p in report.programs]
    totals = report.launches, int(report.bytes_moved), int(report.peak_bytes)
    return PlanSummary(*totals, list(report.rewrites), steps, timelines, target)


def _describe(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    if value.is_nested:
        return f"nested {_dtype(value)}"
    plain = value.layout != torch.strided or value.is_contiguous()
    return describe(value) + ("" if plain else f" with strides {list(value.stride())}")


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _nbytes(values: Iterable[Any]) -> int:
    return sum(x.numel() * x.itemsize for x in values if isinstance(x, Tensor))
