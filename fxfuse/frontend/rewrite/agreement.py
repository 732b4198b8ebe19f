"""What it means for a replacement to keep its class's promise on given inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxfuse.frontend.rewrite.facts import tensors_in
from fxfuse.frontend.rewrite.guards import Miss
from fxfuse.frontend.rewrite.standard import Standard
from fxfuse.ir.dtypes import HALVES

Values = Mapping[str, Any]
Index = tuple[int, ...]
Side = Callable[[Values], Tensor]
# The result in float64: for 0 on the inputs as they are, for n > 0 with them nudged in the nth way.
Ideal = Callable[[int], Tensor]
MAGNITUDES = -1  # asks a rule's `Ideal` for the result on absolute values, in which no terms cancel

# The promise for sums in another order: at most twice eager's distance from float64.
ERROR_RATIO = 2
# On small tensors eager can be right by luck, so a few roundings are allowed beyond that.
SLACK_ULPS = 4
# Small enough for a linear response, and large enough to survive a cast to float32 in the pattern.
NUDGE = 2.0**-16
# A relaxed rule may approximate. This admits GELU as x * sigmoid(1.702 * x), the roughest in common use.
RELAXED_ERROR = 0.02
# Without one of two like roundings, the error falls to 0.71 of eager's. A few elements can't show that.
DROPPED_ROUNDING, FEWEST_ELEMENTS = 0.9, 16
SEED_MEAN = 4  # a gradient of one sign, so that where the inputs' terms cancel, the backward's do too


@dataclass(frozen=True)
class Fault:
    what: str
    index: Index
    want: Tensor
    got: Tensor

    def __str__(self) -> str:
        got, want = self.got[self.index].item(), self.want[self.index].item()
        return f"{self.what} at {list(self.index)} is {got!r}, where eager has {want!r}"


def fault(standard: Standard, pattern: Side, replacement: Side, values: Values, grads: bool) -> Fault | None:
    """The first way in which the replacement is not as close to the pattern as the standard demands."""
    given = copied(values)
    want, got = run(pattern, copied(values)), run(replacement, given)
    for name, value in values.items():
        for before, after in zip(tensors_in(value), tensors_in(given[name])):
            if (index := value_fault("exact", after, before)) is not None:
                return Fault(f"{name}, which the replacement wrote to,", index, before, after)
    dtype = want.dtype
    ideal = functools.cache(lambda nudge: run(pattern, _in_float64(values, nudge)))
    if (index := _rule_fault(standard, got, want, ideal, dtype)) is not None:
        return Fault("the result", index, want, got)
    if standard.rounds_inside and (index := _dropped_rounding(got, want, ideal)) is not None:
        return Fault("the result, which lacks one of the pattern's roundings,", index, want, got)
    if not grads:
        return None
    gradients = functools.partial(_gradients, mean=SEED_MEAN * standard.strict)
    ideals = functools.cache(lambda nudge: gradients(pattern, _in_float64(values, nudge)))
    try:
        wants = gradients(pattern, values)
    except RuntimeError:  # the pattern has no gradient to keep
        return None
    try:
        pairs = zip(wants, gradients(replacement, values))
    except Miss:  # the rule keeps out of training
        return None
    for position, ((name, want), (_, got)) in enumerate(pairs):
        own_ideal = functools.partial(lambda position, nudge: ideals(nudge)[position][1], position)
        if (index := _rule_fault(standard.for_gradients(), got, want, own_ideal, dtype)) is not None:
            return Fault(f"the gradient of {name}", index, want, got)
    return None


def value_fault(numerics: str, got: Tensor, want: Tensor, ideal: Ideal | None = None) -> Index | None:
    """None if `got` may stand for eager's `want`, else the index of its worst element."""
    if want.is_complex():
        parts = [value_fault(numerics, part(got), part(want)) for part in (torch.real, torch.imag)]
        return parts[0] if parts[0] is not None else parts[1]
    if (differs := _differences(got, want)) is None or numerics == "exact" or not want.is_floating_point():
        return differs
    errors = _Errors(got, want, ideal)
    if (lost := errors.lost(relaxed=numerics == "relaxed")) is not None:
        return lost
    eps = torch.finfo(want.dtype).eps
    slack = max(SLACK_ULPS * eps, RELAXED_ERROR if numerics == "relaxed" else 0)
    if errors.ideal is None:  # eager's own error is unknown, so ask for half of the digits
        slack = max(slack, eps**0.5)
    if errors.own.norm() <= ERROR_RATIO * errors.eager.norm() + slack * errors.size.norm().clamp(min=1):
        return None
    # Where terms cancel, the result's size says little. One rounding of each input is the yardstick then.
    if errors.ideal and errors.own.norm() <= SLACK_ULPS * eps * max(x.norm().item() for x in errors.moves()):
        return None
    return errors.worst()


def _rule_fault(
    standard: Standard, got: Tensor, want: Tensor, ideal: Ideal, dtype: torch.dtype
) -> Index | None:
    """Like `value_fault`, for a rule's result or gradient. `dtype` is the result's."""
    reordered = standard.numerics == "reorder" and want.is_floating_point()
    if not reordered or _differences(got, want) is None:
        return value_fault(standard.numerics, got, want, ideal)
    errors = _Errors(got, want, ideal)
    if (lost := errors.lost(relaxed=False)) is not None:
        return lost
    # Under autocast, a gradient is computed in the result's dtype and then widened.
    eps = max(torch.finfo(each).eps for each in (want.dtype, dtype) if each.is_floating_point)
    # One more rounding of each element, and luck, which counts for less the more elements there are.
    slack = eps * (errors.size.norm() / 2 + SLACK_ULPS)
    excess = errors.own.norm() - ERROR_RATIO * errors.eager.norm() - slack
    if excess <= 0 or (errors.ideal and excess <= errors.noise()):
        return None
    judged = errors.ideal and want.dtype != torch.float64  # by something wider than eager's result
    return errors.worst() if standard.strict and judged else value_fault("reorder", got, want, ideal)


def _dropped_rounding(got: Tensor, want: Tensor, ideal: Ideal) -> Index | None:
    """A replacement that leaves out a rounding gives itself away by being more accurate than eager."""
    if want.dtype not in HALVES or want.numel() < FEWEST_ELEMENTS or _differences(got, want) is None:
        return None
    errors = _Errors(got, want, ideal)
    gain = DROPPED_ROUNDING * errors.eager.norm() - errors.own.norm()
    dropped = errors.ideal and gain > 0 and gain > errors.noise()
    return _largest(errors.eager.abs() - errors.own.abs()) if dropped else None


class _Errors:
    """Distances from the result in float64, in units of its largest element so that squares stay in range."""

    def __init__(self, got: Tensor, want: Tensor, ideal: Ideal | None) -> None:
        self.got, self.want, self.ideal = got.detach(), want.detach(), ideal
        try:
            self.best = (ideal(0) if ideal else want).detach().double()
        except RuntimeError:  # the pattern has an op with no float64 form
            self.best, self.ideal = self.want.double(), None
        self._counted = self.want.isfinite() & self.got.isfinite() & self.best.isfinite()
        self._unit = (
            torch.where(self._counted, self.best, 0).abs().max().clamp(min=torch.finfo(want.dtype).tiny)
        )
        self.own, self.eager = self._scaled(self.got - self.best), self._scaled(self.want - self.best)
        self.size = self._scaled(self.best)

    def lost(self, relaxed: bool) -> Index | None:
        """A place where only one of the two is finite, although rounding can't account for that."""
        limits = torch.finfo(self.want.dtype)
        at_the_edge = (self.best.abs() / limits.max - 1).abs() < SLACK_ULPS * limits.eps
        overflows = self.want.isfinite() & ~self.got.isfinite()
        # It is no fault to be right where eager overflows on the way.
        right = (self.got - self.best).abs() < self.best.abs() * limits.eps**0.5
        hides = ~self.want.isfinite() & self.got.isfinite() & ~right
        return _first((overflows if relaxed else overflows | hides) & ~at_the_edge)

    def moves(self) -> list[Tensor]:
        """How far the result moves for a relative change of its inputs."""
        assert self.ideal is not None
        return [self._scaled(self.ideal(n).detach() - self.best) / NUDGE for n in range(1, 5)]

    def noise(self) -> float:
        """What adding in another order can do to an element: a few ulp of its terms, as accumulated."""
        assert self.ideal is not None
        terms = [self._scaled(self.ideal(MAGNITUDES).detach()), *self.moves()]
        eps = torch.finfo(torch.promote_types(self.want.dtype, torch.float32)).eps
        return SLACK_ULPS * eps * max(each.abs().max().item() for each in terms)

    def worst(self) -> Index | None:
        return _largest(self.own.abs())

    def _scaled(self, x: Tensor) -> Tensor:
        return torch.where(self._counted, x, 0).nan_to_num(0, 0, 0) / self._unit


def _differences(got: Tensor, want: Tensor) -> Index | None:
    """The first place with other bits, NaN payloads aside."""
    if not want.is_floating_point():
        return _first(got != want)
    return _first(~(((got == want) & (got.signbit() == want.signbit())) | (got.isnan() & want.isnan())))


def copied(values: Values) -> dict[str, Any]:
    return map_values(values, lambda x: x.detach().clone() if isinstance(x, Tensor) else x)


def _in_float64(values: Values, nudge: int) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(nudge) if nudge > 0 else None

    def widen(x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x
        return in_float64(x.abs() if nudge == MAGNITUDES else x, generator)

    return map_values(values, widen)


def in_float64(x: Tensor, nudges: torch.Generator | None) -> Tensor:
    noise = torch.randn(x.shape, generator=nudges, dtype=torch.float64).to(x.device) if nudges else 0
    return x.detach().double() * (1 + NUDGE * noise)


def run(side: Side, values: Values) -> Tensor:
    with same_draws(list(values.values())):
        return side(values)


def same_draws(values: list[Any]) -> AbstractContextManager[None]:
    """Puts the random streams back afterwards."""
    return torch.random.fork_rng(
        list({x.device for x in tensors_in(values) if x.is_cuda}), device_type="cuda"
    )


@torch.enable_grad()
def _gradients(side: Side, values: Values, mean: float) -> list[tuple[str, Tensor]]:
    values = copied(values)
    named = [(name, x) for name, value in values.items() for x in tensors_in(value) if x.is_floating_point()]
    leaves = [leaf.requires_grad_() for _, leaf in named]
    # A pattern may work in place, which a leaf refuses.
    result = run(side, map_values(values, lambda x: x.clone() if isinstance(x, Tensor) else x))
    if not result.requires_grad:
        return [(name, torch.zeros_like(leaf)) for name, leaf in named]
    # Never zero, and exact in every float dtype, so that float64 is given the same numbers.
    seed = (torch.randint(-32, 32, result.shape, generator=torch.Generator().manual_seed(0)) + 0.5) / 16
    grads = torch.autograd.grad(result, leaves, (seed + mean).to(result), materialize_grads=True)
    return [(name, grad) for (name, _), grad in zip(named, grads)]


def map_values(values: Values, function: Callable[[Any], Any]) -> dict[str, Any]:
    def each(x: Any) -> Any:
        return [each(item) for item in x] if isinstance(x, list) else function(x)

    return {name: each(value) for name, value in values.items()}


def _largest(x: Tensor) -> Index | None:
    return _first(x == x.max())


def _first(mask: Tensor) -> Index | None:
    return tuple(mask.nonzero()[0].tolist()) if mask.any() else None
