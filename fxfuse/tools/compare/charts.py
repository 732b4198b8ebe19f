"""The report's charts, as SVG."""

import io
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib.style
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fxfuse.tools.compare.result import EAGER, Comparison, Sweep, Timeline
from fxfuse.tools.compare.tables import clipped, duration, printable, size, status

# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"]
GREY = "#8a9099"
LABEL_WIDTH = 22
# Text stays text: the browser draws it in any script, and a dollar sign starts no formula.
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
}


def _as_svg(draw: Callable[..., None]) -> Callable[..., bytes]:
    """`draw` is given new axes before its own arguments."""

    def chart(*args: Any, **kwargs: Any) -> bytes:
        with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure, out = Figure(layout="constrained"), io.BytesIO()
            draw(figure.subplots(), *args, **kwargs)
            figure.savefig(out, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
        return out.getvalue()

    return chart


@_as_svg
def speedups(axes: Any, comparison: Comparison, gpu: bool) -> None:
    found = [comparison.speedup(label, gpu=gpu) for label in comparison]
    texts = [
        status(arm).replace("correct", "-") if speedup is None
        else "" if arm.label == EAGER
        else "no difference" if speedup.verdict == "no difference"
        else f"{speedup.value:.2f}x"
        for arm, speedup in zip(comparison.arms, found)
    ]  # fmt: skip
    values = [s.value if s else 0 for s in found]
    reach = [[s.value - s.low if s else 0 for s in found], [s.high - s.value if s else 0 for s in found]]
    _bars(axes, comparison, values, texts, xerr=reach, error_kw={"elinewidth": 1.2})
    axes.axvline(1, color="#333", linewidth=0.8, linestyle=":", zorder=0)
    _finish(axes, comparison, f"Speedup over eager, {'GPU' if gpu else 'wall'} time", lambda x: f"{x:g}x")


@_as_svg
def speedups_by_size(axes: Any, sweep: Sweep, gpu: bool) -> None:
    """A line for each arm, which breaks where the arm isn't correct. The values are evenly spaced."""
    comparisons = list(sweep.labelled().values())
    labels, places = [label for label in comparisons[0] if label != EAGER], range(len(comparisons))
    lines = []
    for label, colour in zip(labels, itertools.cycle(COLOURS)):
        found = [each.speedup(label, gpu=gpu) for each in comparisons]
        value, low, high = ([getattr(s, name, math.nan) for s in found] for name in ("value", "low", "high"))
        lines += axes.plot(places, value, marker="o", color=colour)
        axes.fill_between(places, low, high, color=colour, alpha=0.15, linewidth=0)
    short = lambda text: clipped(printable(str(text)), LABEL_WIDTH)
    axes.legend(lines, [short(label) for label in labels], frameon=False)
    axes.axhline(1, color="#333", linewidth=0.8, linestyle=":", zorder=0)
    axes.figure.set_size_inches(10, 3.5)
    axes.set_xticks(places, [short(value) for value in sweep])
    axes.set(title=f"Speedup over eager, {'GPU' if gpu else 'wall'} time", xlabel=short(sweep.parameter))
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(lambda y, _: f"{y:g}x")


@_as_svg
def starts(axes: Any, comparison: Comparison) -> None:
    for name, shift, alpha in [("cold", -0.19, 1), ("warm", 0.19, 0.5)]:
        times = [getattr(arm, f"{name}_seconds") for arm in comparison.arms]
        texts = [f"{duration(time)} {name}" if time else "" for time in times]
        _bars(axes, comparison, times, texts, shift, height=0.36, alpha=alpha)
    _finish(axes, comparison, "Time to the first result", lambda x: f"{x:g} s")


@_as_svg
def memory(axes: Any, comparison: Comparison) -> None:
    peaks = [arm.peak_bytes for arm in comparison.arms]
    _bars(axes, comparison, peaks, [size(peak) or "" for peak in peaks])
    _finish(axes, comparison, "Peak memory of a call", size)


def _bars(
    axes: Any, comparison: Comparison, values: Sequence[Any], texts: list[str], shift: float = 0, **style: Any
) -> None:
    colours = [GREY, *(COLOURS[i % len(COLOURS)] for i in range(len(comparison.arms) - 1))]
    places = [i + shift for i in range(len(values))]
    bars = axes.barh(places, [value or 0 for value in values], color=colours, **({"height": 0.6} | style))
    axes.bar_label(bars, texts, padding=4)


def _finish(axes: Any, comparison: Comparison, title: str, tick: Callable[[float], Any]) -> None:
    labels = [clipped(printable(label), LABEL_WIDTH) for label in comparison]
    axes.figure.set_size_inches(5, 0.8 + 0.5 * len(labels))
    axes.set_yticks(range(len(labels)), labels)
    axes.set(title=title, ylim=(len(labels) - 0.5, -0.5), xlim=(0, axes.get_xlim()[1] * 1.35))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter(lambda x, _: tick(x))


@_as_svg
def buffers(axes: Any, timeline: Timeline) -> None:
    """Each buffer is a band as thick as its bytes, stacked on those that are live at the same time."""
    axes.figure.set_size_inches(10, 2.8)
    live, bands = [0] * (max(b.last for b in timeline.buffers) + 1), []
    for buffer in sorted(timeline.buffers, key=lambda b: (-b.last, b.first)):
        span = range(max(buffer.first, 0), buffer.last + 1)
        floor = [(x + side, live[x]) for x in span for side in (-0.5, 0.5)]
        bands.append(floor + [(x, y + buffer.nbytes) for x, y in reversed(floor)])
        for x in span:
            live[x] += buffer.nbytes
    drawn = PolyCollection(bands, facecolors=COLOURS, edgecolors="white", linewidths=0.4, alpha=0.8)
    axes.add_collection(drawn)
    title = f"{printable(timeline.name)}: {len(bands)} buffers, at most {size(max(live))} live"
    axes.set(title=title, xlabel="command", xlim=(-0.5, len(live) - 0.5), ylim=(0, 1.05 * max(live) or 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(lambda y, _: size(y) or "")
