"""Runs Dynamo's graph as it is, for the calls that tracing can't describe and no guard keeps away."""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxfuse._compat import tensors
from fxfuse._compat.custom_ops import TRITON_LAUNCH
from fxfuse.frontend.capture.custom_ops import hides_a_write, overwrites_its_operand
from fxfuse.frontend.capture.derivatives import has_product_of_one
from fxfuse.frontend.capture.gaps import sees_around_a_write, viewed_through_a_copy
from fxfuse.frontend.capture.misshapen import has_misshapen_result
from fxfuse.frontend.capture.overlap import Overlap, overlap_test, overlaps, storages_in
from fxfuse.frontend.capture.rejected_writes import may_reject_a_write
from fxfuse.frontend.capture.writes import writes_untraceably
from fxfuse.frontend.nodes import graph_modules, value_of
from fxfuse.frontend.rewrite.canonicalize import written_by

_Compiled = Callable[..., Any]
_Test = Callable[[tuple[Any, ...]], bool]  # of a call's arguments


def needs_eager(gm: fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Kernels can't read fake tensors, and would drop forward-mode gradients.

    Where written arguments overlap, AOTAutograd refuses subclasses, and makes a returned view of an
    argument from the wrong one.
    """
    if tensors.in_forward_mode() or any(map(tensors.is_fake, inputs)) or writes_untraceably(gm):
        return True
    if may_reject_a_write(gm) or overwrites_its_operand(gm) or has_misshapen_result(gm):
        return True
    if hides_a_write(gm) or any(map(has_product_of_one, graph_modules(gm))):
        return True
    if (targets := _targets(gm)) and sees_around_a_write(gm, targets):
        return True
    arguments = gm.graph.find_nodes(op="placeholder")
    if not ((written := _written(gm, arguments)) and _traced_overlaps(inputs, written)):
        return False
    returns_an_argument = storages_in(arguments) & storages_in(gm.graph.output_node().all_input_nodes)
    return any(map(tensors.is_wrapper, inputs)) or bool(returns_an_argument)


def guarding_arguments(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[[_Compiled], _Compiled]:
    """Tracing fixes where in memory the arguments that are written to lie. A call may differ.

    This gives a decorator for the compiled graph, which sends such a call to the graph as it is now.
    Rules take arguments to overlap as they were traced, so they must not have run yet.
    """
    overlaps_otherwise, has_an_offset = _overlap_test(gm, inputs), _offset_test(gm)
    if overlaps_otherwise and has_an_offset:
        differs: _Test | None = lambda args: overlaps_otherwise(args) or has_an_offset(args)
    else:
        differs = overlaps_otherwise or has_an_offset
    if differs is None:
        return lambda compiled: compiled
    graph = copy.deepcopy(gm.graph)
    eager = functools.cache(lambda: torch.compiler.disable(fx.GraphModule(gm, graph).forward))
    return lambda compiled: lambda *args: eager()(*args) if differs(args) else compiled(*args)


def _overlap_test(gm: fx.GraphModule, inputs: Sequence[Any]) -> _Test | None:
    attributes = [node for node in gm.graph.find_nodes(op="get_attr") if tensors.parts(value_of(node))]
    constants = tuple(operator.attrgetter(str(node.target))(gm) for node in attributes)
    sources, given = [*gm.graph.find_nodes(op="placeholder"), *attributes], (*inputs, *constants)
    if sum(bool(tensors.parts(x)) for x in given) < 2 or not (written := _written(gm, sources)):
        return None
    if (traced := _traced_overlaps(given, written)) or any(map(tensors.is_wrapper, given)):
        return lambda args: overlaps(args + constants, written) != traced
    differs = overlap_test(list(map(value_of, sources)), written)
    return (lambda args: differs(args + constants)) if constants else differs


def _offset_test(gm: fx.GraphModule) -> _Test | None:
    viewed = viewed_through_a_copy(gm, _targets(gm))
    positions = [at for at, node in enumerate(gm.graph.find_nodes(op="placeholder")) if node in viewed]
    if not positions:
        return None
    return lambda args: any(part.storage_offset() for at in positions for part in tensors.parts(args[at]))


def _traced_overlaps(inputs: Sequence[Any], written: set[int]) -> set[Overlap]:
    """Tracing sees only those within one storage."""
    return {each for each in overlaps(inputs, written) if each.offsets}


def _written(gm: fx.GraphModule, sources: Sequence[fx.Node]) -> set[int]:
    """The positions of those that the graph may write to.

    Versions miss some writes: those through `.data`, a batch norm's, and those of a user's op or kernel.
    """
    targets = _targets(gm)
    is_written = lambda node: tensors.was_written(value_of(node)) or not targets.isdisjoint(storages_in(node))
    return {at for at, node in enumerate(sources) if is_written(node)}


def _targets(gm: fx.GraphModule) -> set[int]:
    """The storages that the graph's calls may write to."""
    operands = lambda node: node.all_input_nodes if node.target is TRITON_LAUNCH else written_by(node)
    return storages_in(list(map(operands, gm.graph.nodes)))
