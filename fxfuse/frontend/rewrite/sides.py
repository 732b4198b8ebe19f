"""Runs a rule's two sides on real tensors, with their gradients, and holds one to the other."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from fxfuse.frontend.nodes import tensors_in
from fxfuse.frontend.rewrite.guards import Miss
from fxfuse.frontend.rewrite.standard import Standard
from fxfuse.numerics.accuracy import Fault, Place, Reference, dropped_rounding, sum_fault, value_fault
from fxfuse.numerics.reference import in_float64

Values = Mapping[str, Any]
Side = Callable[[Values], Tensor]

SEED_MEAN = 4  # a gradient of one sign, so that where the inputs' terms cancel, the backward's do too


def fault(standard: Standard, pattern: Side, replacement: Side, values: Values, grads: bool) -> Fault | None:
    """The first way in which the replacement is not as close to the pattern as the standard demands."""
    given = copied(values)
    want, got = run(pattern, copied(values)), run(replacement, given)
    for name, value in values.items():
        for before, after in zip(tensors_in(value), tensors_in(given[name])):
            if (place := value_fault("exact", after, before)) is not None:
                return Fault(f"{name}, which the replacement wrote to,", place, before, after)
    dtype = want.dtype

    def judge(standard: Standard, got: Tensor, want: Tensor, reference: Reference) -> Place | None:
        if standard.numerics == "reorder":
            return sum_fault(got, want, reference, dtype, standard.strict)
        return value_fault(standard.numerics, got, want, reference)

    widened = lambda nudge: map_values(values, in_float64(nudge))
    reference = functools.cache(lambda nudge: run(pattern, widened(nudge)))
    if (place := judge(standard, got, want, reference)) is not None:
        return Fault("the result", place, want, got)
    if standard.rounds_inside and (place := dropped_rounding(got, want, reference)) is not None:
        return Fault("the result, which lacks one of the pattern's roundings,", place, want, got)
    if not grads:
        return None
    gradients = functools.partial(_gradients, mean=SEED_MEAN * standard.strict)
    references = functools.cache(lambda nudge: gradients(pattern, widened(nudge)))
    try:
        wants = gradients(pattern, values)
    except RuntimeError:  # the pattern has no gradient to keep
        return None
    try:
        pairs = zip(wants, gradients(replacement, values))
    except Miss:  # the rule keeps out of training
        return None
    for position, ((name, want), (_, got)) in enumerate(pairs):
        own = functools.partial(lambda position, nudge: references(nudge)[position][1], position)
        if (place := judge(standard.for_gradients(), got, want, own)) is not None:
            return Fault(f"the gradient of {name}", place, want, got)
    return None


def copied(values: Values) -> dict[str, Any]:
    return map_values(values, lambda x: x.detach().clone() if isinstance(x, Tensor) else x)


def run(side: Side, values: Values) -> Tensor:
    with same_draws(list(values.values())):
        return side(values)


def same_draws(values: list[Any]) -> AbstractContextManager[None]:
    """Puts the random streams back afterwards."""
    gpus = {x.device for x in tensors_in(values) if x.is_cuda}
    return torch.random.fork_rng(list(gpus), device_type="cuda")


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
