"""Turns each `_foreach` op into one op for each tensor. Scheduling gathers them into a launch again."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from fxfuse._compat.aten import is_aten, name_of, named_arguments
from fxfuse.capture.parts import meta_for_parts, replace_results
from fxfuse.lower.choice import tensor_refusal
from fxfuse.lower.elementwise import ELEMENTWISE
from fxfuse.target import Target

aten = torch.ops.aten
_OVERLOADS = {
    False: ("Tensor", "Tensor_Tensor", "default"),  # by whether the last operand is a number
    True: ("Tensor_Scalar", "Scalar", "default"),
}


def unroll_foreach(graph: fx.Graph, target: Target) -> None:
    for node in list(graph.nodes):
        name = name_of(node.target)
        if not (is_aten(node.target) and name.startswith("_foreach_")) or name.endswith("_"):
            continue
        if tensor_refusal(node, target, host_operands=True) or any(
            user.target is not operator.getitem for user in node.users
        ):
            continue
        arguments = named_arguments(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
        calls = [_one(name.removeprefix("_foreach_"), arguments, at) for at in range(len(node.meta["val"]))]
        if None in calls:
            continue
        with graph.inserting_before(node):
            results = [graph.call_function(*call) for call in calls if call]
        for result, traced in zip(results, node.meta["val"]):
            result.meta = meta_for_parts(node) | {"val": traced, "tensor_meta": None}
        replace_results(graph, node, results)


def _one(name: str, arguments: dict[str, Any], at: int) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """The call for one position of the lists."""
    own = {key: value[at] if isinstance(value, list | tuple) else value for key, value in arguments.items()}
    if name == "norm":
        return aten.linalg_vector_norm.default, (own["self"], own.get("ord", 2)), {"dtype": own.get("dtype")}
    if name == "max":
        return aten.max.default, (own["self"],), {}
    keywords = {"alpha": own.pop("alpha")} if "alpha" in own else {}
    if name in ("addcmul", "addcdiv"):
        keywords["value"] = own.pop("value", own.pop("scalars", 1))
        if _is_tensor(keywords["value"]):
            return None
    operands = tuple(own.values())
    number = not _is_tensor(operands[-1])
    if number:
        name = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(name, name)
    overloads = ("Scalar",) if not _is_tensor(operands[0]) else _OVERLOADS[number]
    candidates = (getattr(getattr(aten, name, None), overload, None) for overload in overloads)
    op = next((op for op in candidates if op in ELEMENTWISE), None)
    return op and (op, operands, keywords)


def _is_tensor(x: Any) -> bool:
    return isinstance(x, fx.Node) and isinstance(x.meta["val"], torch.Tensor)
