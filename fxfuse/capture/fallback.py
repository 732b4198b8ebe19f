"""Runs Dynamo's graph as it is, for the calls that tracing can't describe and no guard keeps away."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import tensors


def needs_eager(inputs: Sequence[Any]) -> bool:
    """Kernels can't read fake tensors, and would drop forward-mode gradients."""
    return tensors.in_forward_mode() or any(map(tensors.is_fake, inputs))


def checking_overlap(
    gm: fx.GraphModule, inputs: Sequence[Any], compiled: Callable[..., Any]
) -> Callable[..., Any]:
    """Tracing fixes how the arguments that are written to overlap the others. Another call may differ.

    Parameters, buffers and optimizer states are taken to stay where they are: there can be thousands.
    """
    watched = [at for at, each in enumerate(inputs) if tensors.is_ordinary(each)]
    arguments = gm.graph.find_nodes(op="placeholder")
    written = {at for at in watched if tensors.was_written(arguments[at].meta.get("example_value"))}
    if not written or len(watched) < 2:
        return compiled

    def overlaps(args: Sequence[Any]) -> set[tuple[int, ...]]:
        storages = [tensors.storage_of(args[at]) for at in watched]
        if len(set(storages)) == len(storages):
            return set()
        groups: dict[int, list[int]] = {}
        for at, storage in zip(watched, storages):
            groups.setdefault(storage, []).append(at)
        return {
            (a, b, args[a].storage_offset(), args[b].storage_offset())
            for group in groups.values()
            for a, b in itertools.combinations(group, 2)
            if (a in written or b in written) and _may_overlap(args[a], args[b])
        }

    traced, eager = overlaps(inputs), torch.compiler.disable(gm.forward)
    return lambda *args: compiled(*args) if overlaps(args) == traced else eager(*args)


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    def end(x: Tensor) -> int:
        return x.data_ptr() + x.itemsize * (1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride())))

    return a.data_ptr() < end(b) and b.data_ptr() < end(a)
