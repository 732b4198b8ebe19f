"""Runs a rule's two sides on real tensors, with their gradients, and holds one to the other."""

import functools
from collections.abc import Callable, Collection, Mapping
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
Side = Callable[[Values], Any]  # it gives a tensor, or several

SEED_MEAN = 4  # a gradient of one sign, so that where the inputs' terms cancel, the backward's do too


def fault(
    standard: Standard, pattern: Side, replacement: Side, values: Values, grads: Collection[str]
) -> Fault | None:
    """The first way in which the replacement is not as close to the pattern as the standard demands.

    `grads` names the values whose gradients are compared.
    """
    given = copied(values)
    wants, gots = tensors_in(run(pattern, copied(values))), tensors_in(run(replacement, given))
    for name, value in values.items():
        for before, after in zip(tensors_in(value), tensors_in(given[name])):
            if (place := value_fault("exact", after, before)) is not None:
                return Fault(f"{name}, which the replacement wrote to,", place, before, after)
    floats = [x.dtype for x in wants if x.is_floating_point()]
    coarsest = max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=torch.int64)

    def judge(
        standard: Standard, got: Tensor, want: Tensor, reference: Reference, dtype: Any
    ) -> Place | None:
        if standard.numerics == "reorder":
            return sum_fault(got, want, reference, dtype, standard.strict)
        return value_fault(standard.numerics, got, want, reference)

    widened = lambda nudge: map_values(values, in_float64(nudge))
    results = functools.cache(lambda nudge: tensors_in(run(pattern, widened(nudge))))
    for position, (want, got) in enumerate(zip(wants, gots, strict=True)):
        what, own = f"result {position}" if len(wants) > 1 else "the result", _item(results, position)
        if (place := judge(standard, got, want, own, want.dtype)) is not None:
            return Fault(what, place, want, got)
        if standard.rounds_inside and (place := dropped_rounding(got, want, own)) is not None:
            return Fault(f"{what}, which lacks one of the pattern's roundings,", place, want, got)
    if not (names := [name for name, _ in _floats(values, grads)]):
        return None
    gradients = functools.partial(_gradients, names=grads, mean=SEED_MEAN * standard.strict)
    references = functools.cache(lambda nudge: gradients(pattern, widened(nudge)))
    try:
        wants = gradients(pattern, values)
    except RuntimeError:  # the pattern has no gradient to keep
        return None
    try:
        gots = gradients(replacement, values)
    except Miss:  # the rule keeps out of training
        return None
    for position, (name, want, got) in enumerate(zip(names, wants, gots)):
        place = judge(standard.for_gradients(), got, want, _item(references, position), coarsest)
        if place is None:
            continue
        if not (standard.whole_program and _is_noise(got, want, references(0)[position], wants)):
            return Fault(f"the gradient of {name}", place, want, got)
    return None


def _is_noise(got: Tensor, want: Tensor, exact: Tensor, others: list[Tensor]) -> bool:
    """Eager's has no right digit, and this one is as nothing beside the other gradients."""
    largest = max(x.abs().max().item() for x in others if x.numel())
    is_tiny = got.abs().max().item() <= torch.finfo(got.dtype).eps ** 0.5 * largest
    return is_tiny and bool((want - exact).norm() >= exact.norm())


def _item(references: Callable[[int], list[Tensor]], position: int) -> Reference:
    return lambda nudge: references(nudge)[position]


def has_gradient(side: Side, values: Values, name: str) -> bool:
    """Some arguments have none, such as a batch norm's running statistics, and refuse to be asked for one."""
    try:
        _gradients(side, values, [name], mean=0)
    except RuntimeError:
        return False
    return True


def copied(values: Values) -> dict[str, Any]:
    return map_values(values, lambda x: x.detach().clone() if isinstance(x, Tensor) else x)


def run(side: Side, values: Values) -> Any:
    with same_draws(list(values.values())):
        return side(values)


def same_draws(values: list[Any]) -> AbstractContextManager[None]:
    """Puts the random streams back afterwards."""
    gpus = {x.device for x in tensors_in(values) if x.is_cuda}
    return torch.random.fork_rng(list(gpus), device_type="cuda")


def _floats(values: Values, names: Collection[str]) -> list[tuple[str, Tensor]]:
    named = ((name, x) for name, value in values.items() if name in names for x in tensors_in(value))
    return [(name, x) for name, x in named if x.is_floating_point()]


@torch.enable_grad()
def _gradients(side: Side, values: Values, names: Collection[str], mean: float) -> list[Tensor]:
    values = copied(values)
    leaves = [leaf.requires_grad_() for _, leaf in _floats(values, names)]
    # A pattern may work in place, which a leaf refuses.
    results = run(side, map_values(values, lambda x: x.clone() if isinstance(x, Tensor) else x))
    # Never zero, and exact in every float dtype, so that float64 is given the same numbers.
    generator = torch.Generator().manual_seed(0)
    seed = lambda x: ((torch.randint(-32, 32, x.shape, generator=generator) + 0.5) / 16 + mean).to(x)
    seeded = [(x, seed(x)) for x in tensors_in(results)]
    if not (seeded := [pair for pair in seeded if pair[0].requires_grad]):
        return list(map(torch.zeros_like, leaves))
    roots, seeds = zip(*seeded)
    return list(torch.autograd.grad(roots, leaves, seeds, materialize_grads=True))


def map_values(values: Values, function: Callable[[Any], Any]) -> dict[str, Any]:
    def each(x: Any) -> Any:
        return [each(item) for item in x] if isinstance(x, list) else function(x)

    return {name: each(value) for name, value in values.items()}
