"""Whether two sets of random draws differ by more than chance. It assumes nothing of their distribution."""

import functools
import math
from typing import Any

import numpy

from fxfuse.numerics.distance import summary

# Draws come in pairs that share nothing with other pairs, since the test needs independent rows.
PAIRS = 16
# How often one check may fail a right arm, over all of its tensors. An arm is checked up to four times.
FALSE_ALARMS = 1e-4


def statistics(first: Any, second: Any, reference: Any) -> Any:
    """One row, for a pair of draws of a value. What can't be measured counts as larger than all else."""
    row = numpy.add(summary(first, reference, second), summary(second, reference, first)) / 2
    return numpy.where(numpy.isnan(row), math.inf, row)


def differ(theirs: Any, ours: Any, rounding: float, values: int) -> bool:
    """Mann and Whitney's test of each statistic, for one of this many `values` that are tested together.

    Rows that are within `rounding` of each other count as the same.
    """
    margin = numpy.full(theirs.shape[1], rounding)
    margin[-1] = 0  # the share of elements that aren't finite
    above = (ours[:, None] > theirs + margin).sum((0, 1))
    below = (theirs[:, None] > ours + margin).sum((0, 1))
    exceptions = PAIRS**2 - max(*above, *below)
    tests = 2 * len(margin) * values
    return exceptions == 0 or _orders(PAIRS, PAIRS, exceptions) * tests <= FALSE_ALARMS * _ALL_ORDERS


_ALL_ORDERS = math.comb(2 * PAIRS, PAIRS)


@functools.cache
def _orders(low: int, high: int, exceptions: int) -> int:
    """How many orders of `low` and `high` things put a low one above a high one at most this often."""
    if exceptions < 0 or not (low and high):
        return int(exceptions >= 0)
    # The top one is either high, or low and so above all the high ones.
    return _orders(low, high - 1, exceptions) + _orders(low - 1, high, exceptions - high)
