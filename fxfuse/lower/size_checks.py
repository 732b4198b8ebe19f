"""Checks at run time the few fused calls that eager accepts at some dynamic sizes, and rejects at others.

Tracing guards most of what eager checks. It takes a selection not to be empty, though, and never compares
the values of an indexed store with its indices.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import fx

from fxfuse._compat.aten import name_of
from fxfuse.ir import symbolic
from fxfuse.ir.backend import Backend
from fxfuse.ir.sizes import Poly, Symbol, evaluate
from fxfuse.ir.steps import Call, leaves
from fxfuse.lower import trial
from fxfuse.lower.elementwise import ELEMENTWISE
from fxfuse.lower.miniature import DERIVES_SIZES, Signature
from fxfuse.lower.origins import origin_of

HUGE = 2**48  # above any static size
MOST_REMEMBERED = 4096


@dataclass(eq=False)
class SizeCheck:
    """Raises eager's error, given the values of a call's dynamic sizes."""

    call: Signature
    sizes: tuple[Poly, ...]
    device: torch.device
    only_if_empty: bool  # it can fail only if one of them is zero
    accepted: set[tuple[int, ...]] = field(default_factory=set)

    @staticmethod
    def of(call: Signature, device: torch.device) -> SizeCheck | None:
        """None if the call is valid at every size."""
        if not (rejected := _rejected_variants(call)):
            return None
        sizes = tuple(dict.fromkeys(size for size in call.sizes() if isinstance(size, Poly)))
        only_if_empty = all(any(evaluate(size, values) == 0 for size in sizes) for values in rejected)
        return SizeCheck(call, sizes, device, only_if_empty)

    def __call__(self, *values: int) -> None:
        if values in self.accepted or (self.only_if_empty and all(values)):
            return
        known: dict[object, int] = dict(zip(self.sizes, values))
        call = self.call.resized(lambda size: known.get(size, size))
        if trial.error_of(call, self.device):
            trial.run(call, self.device)  # at full size, so that the message has the caller's sizes
        if len(self.accepted) >= MOST_REMEMBERED:
            self.accepted.clear()
        self.accepted.add(values)


class PendingChecks:
    """A graph's checks. Each is made as soon as its sizes are known, so that it comes between no kernels."""

    def __init__(self, graph: fx.Graph, backend: Backend, eager: Mapping[fx.Node, str]) -> None:
        self.waiting: dict[Signature, tuple[set[str], Call]] = {}
        if not backend.generates_kernels or not trial.can_ask(backend):
            return
        for position, node in enumerate(graph.nodes):
            tried = node.meta.get(trial.TRIAL)
            if tried is None or node in eager or not _is_checkable(tried.op):
                continue
            if not (symbols := set().union(*map(symbolic.symbols_in, leaves((tried.args, tried.kwargs))))):
                continue
            call = Signature.of(tried.op, tried.args, tried.kwargs, backend.device)
            if check := SizeCheck.of(call, backend.device):
                origin = origin_of(node, position)
                step = Call(check, check.sizes, {}, None, origin, reason=None, ordered=True, fence=True)
                self.waiting.setdefault(call, (symbols, step))

    def ready(self, known: set[str]) -> list[Call]:
        """Takes out those that need no other symbols."""
        found = [call for call, (symbols, _) in self.waiting.items() if symbols <= known]
        return [self.waiting.pop(call)[1] for call in found]


def _is_checkable(op: object) -> bool:
    """Tracing guards all that elementwise ops ask of sizes.

    Eager's gradient ops and batch norms check nothing: their callers do. Wrong sizes would overrun memory.
    """
    trusting = "backward" in name_of(op) or "batch_norm" in name_of(op)
    return not (op in ELEMENTWISE or op in DERIVES_SIZES or trusting)


@functools.lru_cache(1024)
def _rejected_variants(call: Signature) -> list[dict[Symbol, int]]:
    """The values of its symbols, out of their extremes, at which the CPU rejects it."""
    return [values for values in _extremes(call.symbols()) if trial.error_of(call.at(values), trial.CPU)]


def _extremes(symbols: set[Symbol]) -> Iterator[dict[Symbol, int]]:
    """Each symbol in turn at its least, at its least but zero, and huge. The others stay as traced."""
    for varied in sorted(symbols):
        least = varied.least or 0
        for value in dict.fromkeys([least, least or 1, HUGE]):
            yield {each: each.hint for each in symbols} | {varied: value}
