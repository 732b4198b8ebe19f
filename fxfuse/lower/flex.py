"""Hands `flex_attention` alone to torch's fused kernels. As an eager call it stores every score."""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import flex
from fxfuse.ir import symbolic
from fxfuse.ir.backend import Backend
from fxfuse.ir.sizes import hint
from fxfuse.ir.steps import Call, Python, leaves
from fxfuse.lower.nodes import nodes_in

_FUSED = "fxfuse_fused_attention"  # in a node's meta: a FusedAttention, or the reason against one
UNFUSED = "flex_attention, with all its scores in memory,"
FEW_SCORES = 1 << 20  # on the CPU, these take milliseconds, and the C++ compiler many seconds
SCORE_BYTES = 12  # eager holds each in float32 as it is, as modified, and after the softmax


class FusedAttention:
    """Takes the dynamic sizes and the op's arguments. Until it is built, it calls the op."""

    def __init__(self, node: fx.Node, sizes: dict[str, torch.SymInt]) -> None:
        self.op: Any = node.target
        self.symbols = list(sizes)
        self.region, self.passed, self.results = _region(node, list(sizes.values()))
        self.compiled: Callable[..., Any] | None = None

    def __repr__(self) -> str:
        return str(self.op)

    def __call__(self, sizes: list[int], *args: Any) -> Any:
        if self.compiled is None:
            return self.op(*args)
        given = leaves(args)
        results = self.compiled(*sizes, *(given[at] for at in self.passed))
        return fx.node.map_aggregate(self.results, lambda at: None if at is None else results[at])


def choose_fused(module: fx.GraphModule, backend: Backend) -> list[FusedAttention]:
    """Mark each call with what is to run it, and give those that need `build_fused`."""
    placeholders = (node.meta.get("val") for node in module.graph.find_nodes(op="placeholder"))
    integers = (each for each in placeholders if isinstance(each, torch.SymInt))
    sizes = {str(each): each for each in integers if symbolic.symbols_in(each) == {str(each)}}
    fused = []
    for op in flex.FORWARD, flex.BACKWARD:
        for node in module.graph.find_nodes(op="call_function", target=op):
            traced = leaves([each.meta.get("val") for each in node.all_input_nodes])
            symbols = sorted(set().union(*map(symbolic.symbols_in, traced)))
            if reason := _refusal(node, backend, is_sized=sizes.keys() >= set(symbols)):
                node.meta[_FUSED] = reason
            else:
                node.meta[_FUSED] = FusedAttention(node, {name: sizes[name] for name in symbols})
                fused.append(node.meta[_FUSED])
    return fused


def _refusal(node: fx.Node, backend: Backend, is_sized: bool) -> str | None:
    if not backend.generates_kernels:
        return "no kernels are generated"
    if not is_sized:
        return "a size depends on data"
    captured = [user for user in node.users if node.target is flex.BACKWARD and user.args[1] == 3]
    if any(each.users for each in captured) and not backend.fast:
        return "a captured tensor's gradient would be added with atomics"
    scores = _scores(node)
    few = isinstance(scores, int) and scores < FEW_SCORES
    return "they are few" if few and not backend.like_cuda else None


def _scores(node: fx.Node) -> Any:
    query, key = (each.meta["val"] for each in nodes_in(node.args[:2]))
    return math.prod(map(symbolic.to_size, (*query.shape[:-1], key.size(-2))))


def _region(node: fx.Node, sizes: list[torch.SymInt]) -> tuple[fx.GraphModule, list[int], Any]:
    """A graph of the call alone, the positions of its operands among the arguments, and of its results.

    It gives only the results that are used, as the CPU's kernel has no others.
    """
    graph, subgraphs, passed = fx.Graph(), {}, []

    def added(made: fx.Node, traced: Any) -> fx.Node:
        made.meta["val"] = traced.detach() if isinstance(traced, Tensor) else traced
        return made

    for at, size in enumerate(sizes):
        added(graph.placeholder(f"size{at}"), size)
    given = leaves(node.args)
    for at, each in enumerate(given):
        if isinstance(each, fx.Node) and _subgraph(each) is None:
            given[at] = added(graph.placeholder(f"operand{at}"), each.meta["val"])
            passed.append(at)
    for at, each in enumerate(given):
        if isinstance(each, fx.Node) and each.graph is not graph:
            subgraphs[f"subgraph{at}"], given[at] = _subgraph(each), graph.get_attr(f"subgraph{at}")
    op: Any = node.target
    remaining = iter(given)
    call = graph.call_function(op, fx.node.map_aggregate(node.args, lambda _: next(remaining)))
    used: list[fx.Node] = []

    def positions(old: fx.Node, new: fx.Node, traced: Any) -> Any:
        if not isinstance(traced, list | tuple):
            used.append(added(new, traced))
            return len(used) - 1
        picks = {user.args[1]: user for user in old.users}
        return [
            positions(picks[at], graph.call_function(operator.getitem, (new, at)), each)
            if at in picks and each is not None
            else fx.node.map_aggregate(each, lambda _: None)
            for at, each in enumerate(traced)
        ]

    results = positions(node, added(call, node.meta["val"]), node.meta["val"])
    graph.output(tuple(used))
    return fx.GraphModule(subgraphs, graph), passed, results


def _subgraph(node: fx.Node) -> fx.GraphModule | None:
    found = node.op == "get_attr" and operator.attrgetter(str(node.target))(node.graph.owning_module)
    return found if isinstance(found, fx.GraphModule) else None


def build_fused(fused: list[FusedAttention], on_failure: Callable[[Exception], None]) -> None:
    """Layers that differ only in their operands' values share one kernel."""
    built: dict[str, Callable[..., Any] | None] = {}
    for each in fused:
        key = each.region.print_readable(False, include_stride=True, include_device=True)
        subgraphs = [part.graph for part in each.region.children() if isinstance(part, fx.GraphModule)]
        if any(graph.find_nodes(op="get_attr") for graph in subgraphs):
            key = str(id(each))  # the text leaves out a constant's values
        if key not in built:
            try:
                built[key] = flex.compile_region(each.region)
            except Exception as error:
                built[key] = None
                on_failure(error)
        each.compiled = built[key]


def as_chosen(node: fx.Node, call: Call) -> Call:
    """The eager call for any node, changed if `choose_fused` has marked it."""
    chosen = node.meta.get(_FUSED)
    if isinstance(chosen, FusedAttention):
        args = [Python(name, torch.int64) for name in chosen.symbols], *call.args
        return replace(
            call, target=chosen, args=args, reason="attention: torch's fused kernel is the right tool"
        )
    if chosen is None:
        return call
    scratch = hint(_scores(node)) * SCORE_BYTES
    return replace(call, reason=f"attention that stores all its scores: {chosen}", scratch_bytes=scratch)
