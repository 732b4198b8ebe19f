"""Runs Dynamo's graph as it is, for the calls that tracing can't describe and no guard keeps away."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import tensors
from fxfuse._compat.storage import address_of, storage_of
from fxfuse._compat.symbolic import seen
from fxfuse.capture.writes import writes_untraceably
from fxfuse.ir.sizes import span


def needs_eager(gm: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Kernels can't read fake tensors, and would drop forward-mode gradients.

    Where written arguments overlap, AOTAutograd refuses subclasses, and makes a returned view of an
    argument from the wrong one.
    """
    if tensors.in_forward_mode() or any(map(tensors.is_fake, inputs)) or writes_untraceably(gm):
        return True
    if not ((written := _written(gm)) and _overlaps(inputs, written)):
        return False
    given, returned = (_traced(nodes) for nodes in (_arguments(gm), gm.graph.output_node().all_input_nodes))
    memory = lambda traced: {storage_of(x) for each in traced for x in tensors.parts(each)}
    return any(map(tensors.is_wrapper, inputs)) or not memory(given).isdisjoint(memory(returned))


def checking_overlap(
    gm: fx.GraphModule, inputs: Sequence[Any], compiled: Callable[..., Any]
) -> Callable[..., Any]:
    """Tracing fixes how the arguments that are written to overlap the others. Another call may differ."""
    written, watched = _written(gm), [at for at, x in enumerate(inputs) if tensors.parts(x)]
    if not written or len(watched) < 2:
        return compiled
    traced, eager = _overlaps(inputs, written), torch.compiler.disable(gm.forward)
    if traced or any(map(tensors.is_wrapper, inputs)):
        return lambda *args: (compiled if _overlaps(args, written) == traced else eager)(*args)
    pick = operator.itemgetter(*watched)
    sizes = [at for at, x in enumerate(inputs) if isinstance(x, int | torch.SymInt)]
    apart = None  # the last call whose tensors were separate parts of one storage, as in a flat buffer

    def call(*args: Any) -> Any:
        nonlocal apart
        if len(set(map(storage_of, pick(args)))) < len(watched):
            places = [*map(address_of, pick(args)), *map(args.__getitem__, sizes)]
            if places != apart and _overlaps(args, written):
                return eager(*args)
            apart = places
        return compiled(*args)

    return call


def _arguments(gm: fx.GraphModule) -> list[fx.Node]:
    return gm.graph.find_nodes(op="placeholder")


def _traced(nodes: Sequence[fx.Node]) -> list[Any]:
    return [node.meta.get("example_value") for node in nodes]


def _written(gm: fx.GraphModule) -> set[int]:
    return {at for at, traced in enumerate(_traced(_arguments(gm))) if tensors.was_written(traced)}


def _overlaps(args: Sequence[Any], written: set[int]) -> set[tuple[int, ...]]:
    """Each pair of arguments whose bytes may meet, of which one is written to, with where they start."""
    spans = sorted(
        (storage_of(x), *_bytes(x), at) for at, each in enumerate(args) for x in tensors.parts(each)
    )
    found: set[tuple[int, ...]] = set()
    for position, (storage, start, end, a) in enumerate(spans):
        for later in range(position + 1, len(spans)):
            other_storage, other_start, _, b = spans[later]
            if other_storage != storage or other_start >= end:
                break
            if a != b and (a in written or b in written):
                found.add((a, b, start, other_start))
    return found


def _bytes(x: Tensor) -> tuple[int, int]:
    start = seen(x.storage_offset())
    end = start + span(list(map(seen, x.shape)), list(map(seen, x.stride())))
    return start * x.itemsize, end * x.itemsize
