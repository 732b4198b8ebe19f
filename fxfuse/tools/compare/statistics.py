"""Medians and ratios of timings, with intervals, and what counts as a difference."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy

CONFIDENCE = 0.99
RESAMPLES = 2000
# Two compilations of one program keep a lasting gap of a percent or two, from where their code and
# memory happen to lie. No number of samples removes that, so a difference must be larger.
SMALLEST_DIFFERENCE = 1.03


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    @property
    def verdict(self) -> str:
        """Of a speedup: "faster", "slower" or "no difference"."""
        if self.low > SMALLEST_DIFFERENCE:
            return "faster"
        return "slower" if self.high < 1 / SMALLEST_DIFFERENCE else "no difference"


def median(samples: Sequence[float]) -> Estimate:
    return _estimate(numpy.median(samples), _resampled_medians(samples))


def ratio(top: Sequence[float], bottom: Sequence[float]) -> Estimate:
    """The ratio of the medians. Samples at one position come from one round, and are resampled together."""
    value = numpy.median(top) / numpy.median(bottom)
    return _estimate(value, _resampled_medians(top) / _resampled_medians(bottom))


def _resampled_medians(samples: Sequence[float]) -> numpy.ndarray:
    picks = numpy.random.default_rng(0).integers(len(samples), size=(RESAMPLES, len(samples)))
    return numpy.median(numpy.asarray(samples)[picks], axis=1)


def _estimate(value: float | numpy.floating, resampled: numpy.ndarray) -> Estimate:
    low, high = numpy.quantile(resampled, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Estimate(float(value), float(min(low, value)), float(max(high, value)))
