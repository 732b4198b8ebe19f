"""What it means for a replacement to keep its class's promise on given inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxfuse.rewrite.facts import tensors_in
from fxfuse.rewrite.guards import Miss
from fxfuse.rewrite.ops import run_with_kernels

Values = Mapping[str, Any]
Side = Callable[[Values], Tensor]

# The promise for sums in another order: at most twice eager's distance from float64.
ERROR_RATIO = 2
# On small tensors eager can be right by luck, so a few roundings are allowed beyond that.
SLACK_ULPS = 4
# Small enough for a linear response, and large enough to survive a cast to float32 in the pattern.
NUDGE = 2.0**-16
# A relaxed rule may approximate. This admits GELU as x * sigmoid(1.702 * x), the roughest in common use.
RELAXED_ERROR = 0.02


@dataclass(frozen=True)
class Fault:
    what: str
    index: tuple[int, ...]
    want: Tensor
    got: Tensor

    def __str__(self) -> str:
        got, want = self.got[self.index].item(), self.want[self.index].item()
        return f"{self.what} at {list(self.index)} is {got!r}, where eager has {want!r}"


def fault(numerics: str, pattern: Side, replacement: Side, values: Values, grads: bool) -> Fault | None:
    """The first way in which the replacement is not as close to the pattern as its class demands."""
    given = copied(values)
    want, got = run(pattern, copied(values)), run(replacement, given)
    for name, value in values.items():
        for before, after in zip(tensors_in(value), tensors_in(given[name])):
            if (index := value_fault("exact", after, before)) is not None:
                return Fault(f"{name}, which the replacement wrote to,", index, before, after)
    ideal = lambda nudge: run(pattern, _in_float64(values, nudge))
    if (index := value_fault(numerics, got, want, ideal)) is not None:
        return Fault("the result", index, want, got)
    if not grads:
        return None
    # Another formula's gradient rounds in other places, so even an exact rule's is held to "reorder".
    numerics = numerics.replace("exact", "reorder")
    ideals = functools.cache(lambda nudge: _gradients(pattern, _in_float64(values, nudge)))
    try:
        wants = _gradients(pattern, values)
    except RuntimeError:  # the pattern has no gradient to keep
        return None
    try:
        pairs = zip(wants, _gradients(replacement, values))
    except Miss:  # the rule keeps out of training
        return None
    for position, ((name, want), (_, got)) in enumerate(pairs):
        ideal = functools.partial(lambda position, nudge: ideals(nudge)[position][1], position)
        if (index := value_fault(numerics, got, want, ideal)) is not None:
            return Fault(f"the gradient of {name}", index, want, got)
    return None


def value_fault(
    numerics: str, got: Tensor, want: Tensor, ideal: Callable[[int], Tensor] | None = None
) -> tuple[int, ...] | None:
    """None if `got` may stand for eager's `want`, else the index of its worst element.

    `ideal(0)` is the result in float64, and `ideal(n)` the same with the inputs nudged in the nth way.
    """
    got, want = got.detach(), want.detach()
    if want.is_complex():
        parts = [value_fault(numerics, part(got), part(want)) for part in (torch.real, torch.imag)]
        return parts[0] if parts[0] is not None else parts[1]
    if not want.is_floating_point():
        return _first(got != want)
    differs = ~(((got == want) & (got.signbit() == want.signbit())) | (got.isnan() & want.isnan()))
    if numerics == "exact" or not differs.any():
        return _first(differs)
    finite = want.isfinite()
    lost = finite & ~got.isfinite() if numerics == "relaxed" else finite != got.isfinite()
    if lost.any():
        return _first(lost)
    try:
        best = (ideal(0) if ideal else want).detach().double()
    except RuntimeError:  # the pattern has an op with no float64 form
        best, ideal = want.double(), None
    counted = finite & best.isfinite()
    # Dividing by the largest value keeps squares in range.
    limits = torch.finfo(want.dtype)
    scale = torch.where(counted, best, 0).abs().max().clamp(min=limits.tiny)
    error, eager, size = (torch.where(counted, x, 0) / scale for x in (got - best, want - best, best))
    slack = max(SLACK_ULPS * limits.eps, RELAXED_ERROR if numerics == "relaxed" else 0)
    if ideal is None:  # eager's own error is unknown, so ask for half of the digits
        slack = max(slack, limits.eps**0.5)
    if error.norm() <= ERROR_RATIO * eager.norm() + slack * size.norm().clamp(min=1):
        return None
    if ideal:
        # Where terms cancel, the result's size says little. One rounding of each input is the yardstick then.
        moves = (
            torch.where(counted, ideal(n).detach() - best, 0).nan_to_num(0, 0, 0) / scale for n in range(1, 5)
        )
        if error.norm() <= SLACK_ULPS * limits.eps * max(move.norm().item() for move in moves) / NUDGE:
            return None
    return _first(error.abs() == error.abs().max())


def copied(values: Values) -> dict[str, Any]:
    return map_values(values, lambda x: x.detach().clone() if isinstance(x, Tensor) else x)


def _in_float64(values: Values, nudge: int) -> dict[str, Any]:
    generator = torch.Generator().manual_seed(nudge)

    def widen(x: Any) -> Any:
        if not isinstance(x, Tensor) or not x.is_floating_point():
            return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x
        return in_float64(x, generator if nudge else None)

    return map_values(values, widen)


def in_float64(x: Tensor, nudges: torch.Generator | None) -> Tensor:
    noise = torch.randn(x.shape, generator=nudges, dtype=torch.float64).to(x.device) if nudges else 0
    return x.detach().double() * (1 + NUDGE * noise)


def run(side: Side, values: Values) -> Tensor:
    tensors = tensors_in(list(values.values()))
    with same_draws(tensors):
        return run_with_kernels(lambda: side(values), any(each.is_cuda for each in tensors))


def same_draws(values: list[Any]) -> AbstractContextManager[None]:
    """Puts the random streams back afterwards."""
    return torch.random.fork_rng(
        list({x.device for x in tensors_in(values) if x.is_cuda}), device_type="cuda"
    )


@torch.enable_grad()
def _gradients(side: Side, values: Values) -> list[tuple[str, Tensor]]:
    values = copied(values)
    named = [(name, x) for name, value in values.items() for x in tensors_in(value) if x.is_floating_point()]
    leaves = [leaf.requires_grad_() for _, leaf in named]
    # A pattern may work in place, which a leaf refuses.
    result = run(side, map_values(values, lambda x: x.clone() if isinstance(x, Tensor) else x))
    if not result.requires_grad:
        return [(name, torch.zeros_like(leaf)) for name, leaf in named]
    # Never zero, and exact in every float dtype, so that float64 is given the same numbers.
    seed = (torch.randint(-32, 32, result.shape, generator=torch.Generator().manual_seed(0)) + 0.5) / 16
    grads = torch.autograd.grad(result, leaves, seed.to(result), materialize_grads=True)
    return [(name, grad) for (name, _), grad in zip(named, grads)]


def map_values(values: Values, function: Callable[[Any], Any]) -> dict[str, Any]:
    def each(x: Any) -> Any:
        return [each(item) for item in x] if isinstance(x, list) else function(x)

    return {name: each(value) for name, value in values.items()}


def _first(mask: Tensor) -> tuple[int, ...] | None:
    return tuple(mask.nonzero()[0].tolist()) if mask.any() else None
