"""Turns each `_foreach` op into ops on single tensors. Scheduling gathers them into a launch again.

The CPU loops over the plain op. So does CUDA, unless the tensors are alike enough for a kernel of its own.
Of those kernels, the ones in `_kernel_of` round otherwise than the plain op (ATen's Foreach*.cu).
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat.aten import is_aten, name_of, named_arguments
from fxfuse.frontend.capture.parts import meta_for_parts, replace_results
from fxfuse.ir.backend import Backend
from fxfuse.ir.dtypes import HALVES, opmath
from fxfuse.ir.steps import leaves
from fxfuse.ir.symbolic import hint, stride_hints
from fxfuse.lower.choice import tensor_refusal
from fxfuse.lower.elementwise import ELEMENTWISE, Context, devices

aten = torch.ops.aten
_OVERLOADS = {
    False: ("Tensor", "Tensor_Tensor", "default"),  # by whether the last operand is a number
    True: ("Tensor_Scalar", "Scalar", "default"),
}
_SYNONYMS = {"maximum": "clamp_min", "minimum": "clamp_max"}
_PlainCall = tuple[Any, tuple[Any, ...], dict[str, Any]]
_KernelFormula = Callable[..., fx.Node]  # of a function that adds a call to the graph, and the operands


def unroll_foreach(graph: fx.Graph, backend: Backend) -> None:
    for node in list(graph.nodes):
        name = name_of(node.target)
        if not (is_aten(node.target) and name.startswith("_foreach_")) or name.endswith("_"):
            continue
        is_unpacked = all(user.target is operator.getitem for user in node.users)
        if not is_unpacked or tensor_refusal(node, backend, host_operands=True):
            continue
        with graph.inserting_before(node):
            results = _unrolled(node, name.removeprefix("_foreach_"), backend)
        for result, traced in zip(results, node.meta["val"]):
            _describe(result, node, traced)
        if results:
            replace_results(graph, node, results)


def _unrolled(node: fx.Node, name: str, backend: Backend) -> list[fx.Node]:
    """A node for each result, or none if the call is left to eager."""
    name, results = _SYNONYMS.get(name, name), node.meta["val"]
    arguments = named_arguments(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
    positions = [
        {key: value[at] if isinstance(value, list | tuple) else value for key, value in arguments.items()}
        for at in range(len(results))
    ]
    dtype = results[0].dtype
    if devices.FOREACH_HAS_KERNELS[Context(dtype, backend)] and _are_alike(arguments, results):
        if _kernel_may_raise(name, arguments, dtype):
            return []
        if not backend.fast and (formula := _kernel_of(name, arguments, dtype)):
            return [_in_opmath(formula, node, like, *own.values()) for like, own in zip(results, positions)]
    calls = [_plain_call(name, own) for own in positions]
    return [] if None in calls else [node.graph.call_function(*call) for call in calls if call]


def _plain_call(name: str, own: dict[str, Any]) -> _PlainCall | None:
    if name == "norm":
        return aten.linalg_vector_norm.default, (own["self"], own.get("ord", 2)), {"dtype": own.get("dtype")}
    if name == "max":
        return aten.max.default, (own["self"],), {}
    keywords: dict[str, Any] = {key: own.pop(key) for key in ("alpha", "memory_format") if key in own}
    if name in ("addcmul", "addcdiv"):
        keywords["value"] = own.pop("value", own.pop("scalars", 1))
    operands = tuple(own.values())
    if any(map(_is_tensor, keywords.values())):
        return None
    overloads = _OVERLOADS[not _is_tensor(operands[-1])] if _is_tensor(operands[0]) else ("Scalar",)
    candidates = (getattr(getattr(aten, name, None), overload, None) for overload in overloads)
    op = next((op for op in candidates if op in ELEMENTWISE), None)
    return op and (op, operands, keywords)


def _are_alike(arguments: dict[str, Any], results: list[Tensor]) -> bool:
    """ATen's `can_use_fast_route`: one dtype throughout, and one dense layout at each position."""
    lists = [each for each in arguments.values() if isinstance(each, list | tuple) and _is_tensor(each[0])]
    layout = lambda x: (list(map(hint, x.shape)), stride_hints(x))
    for result, *nodes in zip(results, *lists):
        first, *others = operands = [node.meta["val"] for node in nodes]
        if any((x.dtype, x.device) != (results[0].dtype, result.device) for x in (result, *operands)):
            return False
        if not _is_dense(first) or any(layout(x) != layout(first) for x in others):
            return False
    return True


def _is_dense(x: Tensor) -> bool:
    dims = sorted((stride, hint(x.shape[dim])) for dim, stride in stride_hints(x).items())
    return all(stride == math.prod(size for _, size in dims[:at]) for at, (stride, _) in enumerate(dims))


def _kernel_may_raise(name: str, arguments: dict[str, Any], dtype: torch.dtype) -> bool:
    """It refuses a number that overflows, which the plain op would wrap, and has no integer powers."""
    if not dtype.is_floating_point and name == "pow":
        return not isinstance(arguments["self"], list | tuple)
    if dtype == torch.bool or name == "div":
        return False
    limit = torch.finfo(opmath(dtype)) if dtype.is_floating_point else torch.iinfo(dtype)
    numbers = [x for x in leaves(arguments) if isinstance(x, int | float) and math.isfinite(x)]
    return not all(limit.min <= x <= limit.max for x in numbers)


def _kernel_of(name: str, arguments: dict[str, Any], dtype: torch.dtype) -> _KernelFormula | None:
    if not dtype.is_floating_point:
        return None
    if name == "div" and "scalars" in arguments:  # a single number's reciprocal is taken, but not a list's
        return lambda call, a, b: call(aten.div.Tensor, a, b)
    if name == "pow":
        # No exponent has a formula of its own, and a number is not rounded to 16 bits.
        first = leaves(arguments["exponent"])[0]
        rounds_base = dtype in HALVES and not isinstance(arguments["self"], list | tuple)
        if rounds_base or not _is_tensor(first):
            return lambda call, a, b: call(aten.pow.Tensor_Tensor, a, b)
    if name in ("clamp_min", "clamp_max"):  # between 0.0 and -0.0, the bound wins
        extremum = aten.maximum.default if name == "clamp_min" else aten.minimum.default
        return lambda call, a, b: call(aten.where.self, call(aten.eq.Tensor, a, b), b, call(extremum, a, b))
    return None


def _in_opmath(formula: _KernelFormula, whole: fx.Node, like: Tensor, *operands: Any) -> fx.Node:
    """Tensors are widened and numbers become tensors, all in the result's layout. Only the result rounds."""
    dtype, tensor = opmath(like.dtype), next(filter(_is_tensor, operands))

    def call(op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        traced = torch.empty_like(like, dtype=torch.bool if op is aten.eq.Tensor else dtype)
        return _describe(whole.graph.call_function(op, args, kwargs), whole, traced)

    def widened(x: Any) -> fx.Node:
        if not _is_tensor(x):
            return call(aten.full_like.default, tensor, x, dtype=dtype)
        return x if dtype == like.dtype else call(aten._to_copy.default, x, dtype=dtype)

    result = formula(call, *map(widened, operands))
    return result if dtype == like.dtype else call(aten._to_copy.default, result, dtype=like.dtype)


def _describe(part: fx.Node, whole: fx.Node, traced: Tensor) -> fx.Node:
    part.meta = meta_for_parts(whole) | {"val": traced}
    return part


def _is_tensor(x: Any) -> bool:
    return isinstance(x, fx.Node) and isinstance(x.meta["val"], Tensor)
