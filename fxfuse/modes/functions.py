"""The five functions. Each looks up a plan, or inside torch.compile writes its ops into the graph."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fxfuse.frontend.contraction.operation import Descriptor, Modes, Request, validate_call
from fxfuse.modes.plan import Dtype, Plan, Settings, traced
from fxfuse.modes.recipe import Factors

MOST_PLANS = 512  # the least recently used goes first


def contract(
    a: Tensor,
    a_modes: Modes,
    b: Tensor,
    b_modes: Modes,
    out_modes: Modes,
    *,
    alpha: Any = 1,
    c: Tensor | None = None,
    c_modes: Modes | None = None,
    beta: Any = 1,
    compute_dtype: Dtype = None,
    out_dtype: Dtype = None,
    options: Settings = None,
) -> Tensor:
    """`alpha * sum(a * b) + beta * c`, where the sum is over the modes that the output lacks."""
    request = ("contract", out_modes, (), compute_dtype, out_dtype)
    tensors = (a, b) if c is None else (a, b, c)
    return _call(request, tensors, (a_modes, b_modes, c_modes), options, (alpha, beta, 1))


def reduce(
    x: Tensor,
    modes: Modes,
    out_modes: Modes,
    op: str = "sum",
    *,
    alpha: Any = 1,
    c: Tensor | None = None,
    c_modes: Modes | None = None,
    beta: Any = 1,
    compute_dtype: Dtype = None,
    out_dtype: Dtype = None,
    options: Settings = None,
) -> Tensor:
    """`alpha * op(x) + beta * c`, where `op` reduces the modes that the output lacks."""
    request = ("reduce", out_modes, (op,), compute_dtype, out_dtype)
    return _call(request, (x,) if c is None else (x, c), (modes, c_modes), options, (alpha, beta, 1))


def permute(
    x: Tensor,
    axes: Sequence[int],
    *,
    alpha: Any = 1,
    compute_dtype: Dtype = None,
    out_dtype: Dtype = None,
    options: Settings = None,
) -> Tensor:
    """`alpha * x.permute(axes)` as a new packed tensor."""
    return _call(("permute", axes, (), compute_dtype, out_dtype), (x,), (None,), options, (alpha, 1, 1))


def elementwise_binary(
    a: Tensor,
    a_modes: Modes,
    b: Tensor,
    b_modes: Modes,
    out_modes: Modes,
    op: str = "add",
    *,
    alpha: Any = 1,
    beta: Any = 1,
    compute_dtype: Dtype = None,
    out_dtype: Dtype = None,
    options: Settings = None,
) -> Tensor:
    """`op(alpha * a, beta * b)`, broadcast by name."""
    request = ("elementwise", out_modes, (op,), compute_dtype, out_dtype)
    return _call(request, (a, b), (a_modes, b_modes), options, (alpha, beta, 1))


def elementwise_trinary(
    a: Tensor,
    a_modes: Modes,
    b: Tensor,
    b_modes: Modes,
    c: Tensor,
    c_modes: Modes,
    out_modes: Modes,
    op_ab: str = "add",
    op_abc: str = "add",
    *,
    alpha: Any = 1,
    beta: Any = 1,
    gamma: Any = 1,
    compute_dtype: Dtype = None,
    out_dtype: Dtype = None,
    options: Settings = None,
) -> Tensor:
    """`op_abc(op_ab(alpha * a, beta * b), gamma * c)`, broadcast by name."""
    request = ("elementwise", out_modes, (op_ab, op_abc), compute_dtype, out_dtype)
    return _call(request, (a, b, c), (a_modes, b_modes, c_modes), options, (alpha, beta, gamma))


def _call(
    request: tuple, tensors: tuple[Tensor, ...], modes: tuple, options: Any, factors: Factors
) -> Tensor:
    if is_dynamo_compiling():
        return traced(validate_call(Request(*request), tensors, modes), tensors, factors)
    try:
        layouts = [(x.shape, x.stride(), x.dtype, x.device, x.layout) for x in tensors]
        try:
            plan = _plan(request, modes, options and _hashable(options), *layouts)
        except TypeError:  # modes may be lists
            plan = _plan(_hashable(request), _hashable(modes), _hashable(options), *layouts)
    except (AttributeError, TypeError, RuntimeError):
        operation = validate_call(Request(*request), tensors, modes)  # names any bad argument
        if all(type(n) is int for x in tensors for n in (*x.shape, *x.stride())):
            raise
        return traced(operation, tensors, factors)  # another tracer's symbolic sizes
    return plan._run(tensors, *factors)


def _hashable(x: Any) -> Any:
    if isinstance(x, Mapping):
        return frozenset([(name, _hashable(value)) for name, value in x.items()])
    return tuple(map(_hashable, x)) if isinstance(x, (list, tuple)) else x


@functools.lru_cache(MOST_PLANS)
def _plan(request: tuple[Any, ...], modes: tuple[Any, ...], options: Any, *layouts: Any) -> Plan:
    if any(each[-1] != torch.strided for each in layouts):
        raise TypeError("only strided tensors have modes")
    descriptors = [
        Descriptor(size, strides, dtype, own, device)
        for (size, strides, dtype, device, _), own in zip(layouts, modes)
    ]
    return Plan(Request(*request), descriptors, dict(options) if isinstance(options, frozenset) else options)


cache_info, cache_clear = _plan.cache_info, _plan.cache_clear
