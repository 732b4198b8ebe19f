"""Random draws inside the subgraphs of a higher-order op such as `cond`, which FX takes to have no effect."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator
from typing import Any
from unittest import mock

from torch import fx
from torch._ops import HigherOrderOperator

from fxfuse._compat.aten import is_random

_DRAWS = "fxfuse_draws"  # noted in a node's meta, as the partitioner's copy of it has no module to look in


def draws(node: fx.Node) -> bool:
    return is_random(node.target) or _draws_inside(node)


def _draws_inside(node: fx.Node) -> bool:
    if not isinstance(node.target, HigherOrderOperator):
        return False
    if (owner := node.graph.owning_module) is not None:
        names = [str(each.target) for each in node.all_input_nodes if each.op == "get_attr"]
        held = (operator.attrgetter(name)(owner) for name in names)
        subgraphs = [each.graph for each in held if isinstance(each, fx.GraphModule)]
        node.meta[_DRAWS] = any(draws(each) for graph in subgraphs for each in graph.nodes)
    return node.meta.get(_DRAWS, False)


@contextlib.contextmanager
def keeping_inner_draws() -> Iterator[None]:
    """Such an op advances the random stream, so it is not dead code even if its result is unused."""
    original = fx.Node.is_impure

    def is_impure(node: fx.Node, *args: Any, **kwargs: Any) -> bool:
        return _draws_inside(node) or original(node, *args, **kwargs)

    with mock.patch.object(fx.Node, "is_impure", is_impure):
        yield
