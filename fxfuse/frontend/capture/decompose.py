"""Replaces composite ops by the ops that they are made of, tracing each distinct call once."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import aot
from fxfuse._compat.aten import is_random
from fxfuse.frontend.capture.draws import draw_decomposition, keep_keys, skip_allocations_before_draws
from fxfuse.frontend.capture.foreach import unroll_foreach
from fxfuse.frontend.capture.parts import copy_template, meta_for_parts, replace_results
from fxfuse.frontend.decompositions.table import RANDOM_DECOMPOSITIONS, decompositions_for
from fxfuse.ir import symbolic
from fxfuse.ir.backend import Backend
from fxfuse.ir.steps import leaves
from fxfuse.lower.choice import tensor_refusal
from fxfuse.lower.elementwise import Unsupported
from fxfuse.lower.nodes import is_view, nodes_in, tensors_of
from fxfuse.lower.trial import rejection

aten = torch.ops.aten


def decompose(graph: fx.Graph, backend: Backend) -> None:
    unroll_foreach(graph, backend)
    skip_allocations_before_draws(graph)
    templates: dict[Hashable, fx.Graph | None] = {}
    decompositions, seeds = decompositions_for(backend), _Seeds(graph)
    pending = list(graph.nodes)[::-1]
    while pending:
        node = pending.pop()
        random = backend.fast and is_random(node.target)
        table = RANDOM_DECOMPOSITIONS if random else decompositions
        if (decomposition := table.get(node.target) or draw_decomposition(node, backend)) is None:
            continue
        if tensor_refusal(node, backend, decomposing=True) or rejection(node, backend):
            continue
        args = (seeds.take(node), *node.args) if random else node.args
        operands = nodes_in((args, node.kwargs))
        forms = fx.node.map_arg((args, node.kwargs, node), lambda each: _form(each.meta["val"]))
        if (key := (node.target, repr(forms))) not in templates:
            templates[key] = _trace(decomposition, args, node, operands)
        if (template := templates[key]) is not None:
            parts = _splice(graph, node, template, operands)
            pending += [part for part in parts[::-1] if part.target is not node.target]
    seeds.draw()
    keep_keys(graph)


def _form(traced: Any) -> Any:
    if isinstance(traced, list | tuple):
        return list(map(_form, traced))
    if isinstance(traced, Tensor):
        return traced.dtype, traced.device, traced.shape, traced.stride(), traced.storage_offset()
    return traced


def _trace(
    decomposition: Callable[..., Any], args: tuple[Any, ...], node: fx.Node, operands: list[fx.Node]
) -> fx.Graph | None:
    def function(*values: Any) -> list[Any]:
        remaining = iter(values)
        given, named = fx.node.map_arg((args, node.kwargs), lambda _: next(remaining))
        results = leaves([decomposition(*given, **named)])
        return [_conformed(result, like) for result, like in zip(results, leaves([node.meta["val"]]))]

    try:
        return aot.trace_function(function, [each.meta["val"] for each in operands])
    except Unsupported:
        return None


def _conformed(result: Tensor | None, like: Tensor | None) -> Tensor | None:
    """In the dtype and shape that the op gives. A result that a decomposition leaves out is never used."""
    if like is None:
        return None
    if result is None or any(map(symbolic.is_zero, like.shape)):
        return torch.zeros(like.shape, dtype=like.dtype, device=like.device)
    if result.ndim != like.ndim:
        result = result.reshape(like.shape)
    return result.to(like.dtype)


def _splice(graph: fx.Graph, node: fx.Node, template: fx.Graph, operands: list[fx.Node]) -> list[fx.Node]:
    """Put a copy of the template in the node's place, and return its parts."""
    inherited = meta_for_parts(node)
    results: list[Any] = []
    with graph.inserting_before(node):
        copies = copy_template(template, operands, inherited)
        for step, traced in zip(leaves(template.output_node().args), leaves([node.meta["val"]])):
            if (result := copies.get(step)) is not None:
                shared = result in operands or result in results or is_view(result)
                if shared or _form(result.meta["val"]) != _form(traced):
                    # A kernel writes the layout that tracing recorded, whatever its op would choose.
                    result = graph.call_function(aten.clone.default, (result,))
                result.meta = inherited | {"val": traced}
            results.append(result)
    replace_results(graph, node, results)
    return [part for step, part in copies.items() if step.op == "call_function"]


class _Seeds:
    """Under numerics="fast", one eager draw gives every random op of a graph its seed."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.taken: list[fx.Node] = []

    def take(self, node: fx.Node) -> fx.Node:
        """A 0-d int64 tensor, which `draw` connects to its source."""
        with self.graph.inserting_before(node):
            seed = self.graph.call_function(aten.select.int, (None, 0, len(self.taken)))
        seed.meta = {"val": tensors_of(node)[0].new_empty((), dtype=torch.int64), "tensor_meta": None}
        self.taken.append(seed)
        return seed

    def draw(self) -> None:
        if not any(seed.users for seed in self.taken):
            for seed in self.taken:
                self.graph.erase_node(seed)
            return
        traced = self.taken[0].meta["val"].new_empty(len(self.taken))
        arguments = (-(2**63), 2**63 - 1, [len(self.taken)]), {"dtype": torch.int64, "device": traced.device}
        with self.graph.inserting_before(self.taken[0]):
            source = self.graph.call_function(aten.randint.low, *arguments)
        source.meta = {"val": traced, "tensor_meta": None}
        for position, seed in enumerate(self.taken):
            seed.update_arg(0, source)
            seed.meta["val"] = traced[position]
