"""What the passes over Dynamo's graph ask of a node. lower/nodes.py does the same for ATen graphs."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, fx


def value_of(arg: Any) -> Any:
    return arg.meta.get("example_value") if isinstance(arg, fx.Node) else arg


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [each for item in value for each in tensors_in(item)] if isinstance(value, list | tuple) else []


def is_tensor(arg: Any) -> bool:
    return isinstance(value_of(arg), Tensor)


def tensors_given(node: fx.Node) -> list[Tensor]:
    return tensors_in([value_of(each) for each in node.all_input_nodes])


def graph_modules(gm: fx.GraphModule) -> list[fx.GraphModule]:
    """With the bodies of its checkpoints, branches and autograd functions."""
    return [each for each in gm.modules() if isinstance(each, fx.GraphModule)]


def all_nodes(gm: fx.GraphModule) -> list[fx.Node]:
    return [node for module in graph_modules(gm) for node in module.graph.nodes]


def run_node(node: fx.Node, value: Callable[[fx.Node], Any]) -> Any:
    args, kwargs = fx.map_arg((node.args, node.kwargs), value)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)
