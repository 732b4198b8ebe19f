"""Whether a result may stand for eager's: by its bits, or by its distance from the result in float64."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxfuse.ir.dtypes import HALVES
from fxfuse.numerics.distance import Distance, distance
from fxfuse.numerics.reference import MAGNITUDES, NUDGE, NUDGES

Place = tuple[int, ...]  # of an element
Reference = Callable[[int], Tensor]  # the result on the inputs that `in_float64` gives for this nudge

# The promise for sums in another order: at most twice eager's distance from float64.
ERROR_RATIO = 2
# On small tensors eager can be right by luck, so a few roundings are allowed beyond that.
SLACK_ULPS = 4
# A relaxed rule may approximate. This admits GELU as x * sigmoid(1.702 * x), the roughest in common use.
RELAXED_ERROR = 0.02
# Without one of two like roundings, the error falls to 0.71 of eager's. A few elements can't show that.
DROPPED_ROUNDING, FEWEST_ELEMENTS = 0.9, 16


def allowance(eagers_error: float, slack: float = 0, leeway: float = 1) -> float:
    """The largest error that passes. A `leeway` above 1 is for a backend that never made our promise."""
    return leeway * ERROR_RATIO * eagers_error + slack


@dataclass(frozen=True)
class Fault:
    what: str
    place: Place
    want: Tensor
    got: Tensor

    def __str__(self) -> str:
        got, want = self.got[self.place].item(), self.want[self.place].item()
        return f"{self.what} at {list(self.place)} is {got!r}, where eager has {want!r}"


def value_fault(numerics: str, got: Tensor, want: Tensor, reference: Reference | None = None) -> Place | None:
    """None if `got` may stand for eager's `want`, else the place of its worst element."""
    if want.is_complex():
        parts = [value_fault(numerics, part(got), part(want)) for part in (torch.real, torch.imag)]
        return parts[0] if parts[0] is not None else parts[1]
    if (differs := _other_bits(got, want)) is None or numerics == "exact" or not want.is_floating_point():
        return differs
    return _Errors(got, want, reference).fault(relaxed=numerics == "relaxed")


def sum_fault(
    got: Tensor, want: Tensor, reference: Reference, dtype: torch.dtype, strict: bool
) -> Place | None:
    """For a sum in another order, in `dtype`. Unless `strict`, all that `value_fault` passes does too."""
    if not want.is_floating_point() or _other_bits(got, want) is None:
        return value_fault("reorder", got, want)
    errors = _Errors(got, want, reference)
    if (lost := errors.lost(relaxed=False)) is not None:
        return lost
    # Under autocast, a gradient is computed in the result's dtype and then widened.
    eps = max(torch.finfo(each).eps for each in (want.dtype, dtype) if each.is_floating_point)
    # One more rounding of each element, and luck, which counts for less the more elements there are.
    slack = eps / 2 * errors.own.exact_norm + eps * SLACK_ULPS * errors.largest
    excess = errors.own.norm - allowance(errors.eager.norm, slack)
    if excess <= 0 or (errors.reference and excess <= errors.noise()):
        return None
    judged = errors.reference and want.dtype != torch.float64  # by something wider than eager's result
    return errors.worst() if strict and judged else errors.fault(relaxed=False)


def dropped_rounding(got: Tensor, want: Tensor, reference: Reference) -> Place | None:
    """A result that lacks one of eager's roundings gives itself away by being more accurate."""
    if want.dtype not in HALVES or want.numel() < FEWEST_ELEMENTS or _other_bits(got, want) is None:
        return None
    errors = _Errors(got, want, reference)
    gain = DROPPED_ROUNDING * errors.eager.norm - errors.own.norm
    dropped = errors.reference and gain > 0 and gain > errors.noise()
    return _largest(errors.of(want) - errors.of(got)) if dropped else None


class _Errors:
    """The distances of `got` and of eager's `want` from the result in float64, where all three are finite."""

    def __init__(self, got: Tensor, want: Tensor, reference: Reference | None) -> None:
        self.got, self.want, self.reference = got.detach(), want.detach(), reference
        try:
            self.exact = (reference(0) if reference else want).detach().double()
        except RuntimeError:  # an op with no float64 form
            self.exact, self.reference = self.want.double(), None
        self._counted = self.exact.where(self.want.isfinite() & self.got.isfinite(), math.nan)
        self.own, self.eager = distance(got, self._counted), distance(want, self._counted)
        self.limits = torch.finfo(want.dtype)
        self.largest = max(self.own.exact_peak, self.limits.tiny)

    def fault(self, relaxed: bool) -> Place | None:
        if (lost := self.lost(relaxed)) is not None:
            return lost
        slack = max(SLACK_ULPS * self.limits.eps, RELAXED_ERROR if relaxed else 0)
        if self.reference is None:  # eager's own error is unknown, so ask for half of the digits
            slack = max(slack, self.limits.eps**0.5)
        if self.own.norm <= allowance(self.eager.norm, slack * max(self.own.exact_norm, self.largest)):
            return None
        # Where terms cancel, the result's size says little. One rounding of each input is the yardstick then.
        response = max((move.norm / NUDGE for move in self._moves()), default=0)
        return None if self.own.norm <= SLACK_ULPS * self.limits.eps * response else self.worst()

    def lost(self, relaxed: bool) -> Place | None:
        """A place where only one of the two is finite, although rounding can't account for that."""
        at_the_edge = (self.exact.abs() / self.limits.max - 1).abs() < SLACK_ULPS * self.limits.eps
        overflows = self.want.isfinite() & ~self.got.isfinite()
        # It is no fault to be right where eager overflows on the way.
        right = (self.got - self.exact).abs() < self.exact.abs() * self.limits.eps**0.5
        hides = ~self.want.isfinite() & self.got.isfinite() & ~right
        return _first((overflows if relaxed else overflows | hides) & ~at_the_edge)

    def noise(self) -> float:
        """What adding in another order can do to an element: a few ulp of its terms, as accumulated."""
        assert self.reference is not None
        uncancelled = distance(self._counted, self.reference(MAGNITUDES)).exact_peak
        terms = max(uncancelled, *(move.peak / NUDGE for move in self._moves()))
        return SLACK_ULPS * torch.finfo(torch.promote_types(self.want.dtype, torch.float32)).eps * terms

    def of(self, x: Tensor) -> Tensor:
        return (x.detach() - self._counted).abs().nan_to_num(0, 0, 0)

    def worst(self) -> Place | None:
        return _largest(self.of(self.got))

    def _moves(self) -> list[Distance]:
        """How far the result moves when its inputs are nudged."""
        return [distance(self.reference(n), self._counted) for n in NUDGES] if self.reference else []


def _other_bits(got: Tensor, want: Tensor) -> Place | None:
    """NaN payloads aside."""
    if not want.is_floating_point():
        return _first(got != want)
    return _first(~(((got == want) & (got.signbit() == want.signbit())) | (got.isnan() & want.isnan())))


def _largest(x: Tensor) -> Place | None:
    return _first(x == x.max())


def _first(mask: Tensor) -> Place | None:
    return tuple(mask.nonzero()[0].tolist()) if mask.any() else None
