"""Distances between tensors, in float64, a slice at a time so that large ones fit in memory."""

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

SLICE, CPU_SLICE = 1 << 24, 1 << 16  # Timed: elements. A CPU's stay in its cache
HUGE = 1e300  # stands for an error relative to zero, since JSON has no infinity


class Distance(NamedTuple):
    norm: float = 0  # of the difference; for integers, how many elements differ
    peak: float = 0  # its largest element
    exact_norm: float = 0
    exact_peak: float = 0
    misplaced: int = 0  # elements that are NaN or infinite and are not eager's, or that should have been

    @property
    def overall(self) -> float:
        return _ratio(self.norm, self.exact_norm)

    @property
    def worst(self) -> float:
        return _ratio(self.peak, self.exact_peak)


def distance(found: Tensor, exact: Tensor, eager: Tensor | None = None) -> Distance:
    """From `found` to `exact`, over the elements that are finite in them and in `eager`."""
    eager = exact if eager is None else eager
    if not (eager.is_floating_point() or eager.is_complex()):
        return Distance((found != exact).sum().item(), exact_norm=eager.numel())
    norms, peaks, misplaced = [0.0, 0.0], [0.0, 0.0], 0
    for x, reference, e in _slices(found, exact, eager):
        measured = [x - reference, reference]
        if not (measured[0].sum() + e.sum()).isfinite():
            finite = x.isfinite() & reference.isfinite()
            same = (x == e) | (x.isnan() & e.isnan()) | (x.isfinite() & e.isfinite())
            misplaced += int((~(same | finite)).sum())  # avoiding an overflow that eager has is no fault
            measured = [each.where(finite & e.isfinite(), 0) for each in measured]
        for i, values in enumerate(map(torch.abs, measured)):
            if peak := values.max().item():
                norm = peak * (values / peak).norm().item()  # squares may overflow
                # An infinite norm would allow any error.
                norms[i], peaks[i] = min(math.hypot(norms[i], norm), sys.float_info.max), max(peaks[i], peak)
    return Distance(norms[0], peaks[0], norms[1], peaks[1], misplaced)


def summary(drawn: Any, eager: Any, other: Any) -> list[float]:
    """Of one draw of a random value: its size, its mean, two distances, and the share that isn't finite.

    The distance from one of eager's draws catches a wrong function of the right noise, and that from
    another draw of its own catches noise that never changes.
    """
    tensors = [torch.as_tensor(math.nan if x is None else x) for x in (drawn, eager, other)]
    if len({x.dtype for x in tensors}) > 1:
        return [math.nan] * 5
    if len({x.shape for x in tensors}) > 1:  # the shape may be random too
        size, mean, *_, lost = summary(drawn, drawn, drawn)
        return [size, mean, tensors[0].numel(), 0, lost]
    sums = torch.zeros(5, dtype=torch.float64)
    for pieces in _slices(*tensors):
        x, a, b = (piece.real.nan_to_num(0, 0, 0) for piece in pieces)
        terms = x, x.square(), (x - a).square(), (x - b).square(), x != pieces[0].real
        sums += torch.stack([term.sum(dtype=torch.float64) for term in terms]).cpu()
    mean, *squares, lost = (sums / max(tensors[0].numel(), 1)).tolist()
    size, *apart = map(math.sqrt, squares)
    return [size, mean, *apart, lost]


def _slices(*tensors: Tensor) -> Iterator[list[Tensor]]:
    flat = [x.detach().reshape(-1) for x in tensors]
    length = CPU_SLICE if flat[0].is_cpu else SLICE
    for start in range(0, len(flat[0]), length):
        pieces = (x[start : start + length] for x in flat)
        yield [x.to(torch.complex128 if x.is_complex() else torch.float64) for x in pieces]


def _ratio(part: float, whole: float) -> float:
    return min(part / whole, HUGE) if whole else HUGE if part else 0.0
