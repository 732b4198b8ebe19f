"""Changes the `autograd.Function` that AOTAutograd makes for each of our graphs, and no other."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper
from torch._functorch._aot_autograd.schemas import SubclassCreationMeta

from fxfuse._compat.autograd_nodes import reachable
from fxfuse._compat.ownership import nothing_spare
from fxfuse._compat.patching import hidden_from_dynamo, wrapping

_STAND_IN = "_fxfuse_stand_in"
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_unpack = torch._C._FunctionBase.saved_tensors.__get__  # type: ignore[attr-defined]
_packed = torch._C._FunctionBase._raw_saved_tensors.__get__  # type: ignore[attr-defined]


def adapting_functions() -> contextlib.AbstractContextManager[None]:
    """This holds for a function that is traced, and for one that is found in the cache."""

    def post_compile(original: Any, wrapper: Any, compiled: Any, *args: Any, **kwargs: Any) -> Any:
        if wrapper.trace_joint:
            _adapt(compiled.__self__)
        return original(wrapper, compiled, *args, **kwargs)

    return wrapping(RuntimeWrapper, "post_compile", post_compile)


def _adapt(function: Any) -> None:
    """An unused output's gradient arrives as None, and saved tensors that anyone has seen are left intact."""
    run_forward, run_backward, key = function.forward, function.backward, function._compiled_autograd_key
    if function.maybe_subclass_metadata:
        run_backward = _with_subclasses(function)

    def forward(ctx: Any, *args: Any) -> Any:
        ctx.set_materialize_grads(False)
        if _saved_tensor_hooks(True):
            ctx.saved_were_seen = True
        return run_forward(ctx, *args)

    @hidden_from_dynamo
    def backward(ctx: Any, *tangents: Any) -> Any:
        if ctx.saved_were_seen:
            with nothing_spare():
                gradients = run_backward(ctx, *tangents)
        else:
            gradients = run_backward(ctx, *tangents)
        return _refusing_a_second_derivative(ctx, gradients) if torch.is_grad_enabled() else gradients

    def compiled_autograd_key(ctx: Any) -> Any:
        ctx.set_materialize_grads(True)  # it runs the traced backward in place of ours
        return key(ctx)

    function.forward, function.backward = staticmethod(forward), staticmethod(backward)
    function._compiled_autograd_key = staticmethod(compiled_autograd_key)
    _ignore_unit_strides(function.metadata.subclass_tangent_meta)
    context = function._backward_cls
    context.saved_were_seen = False
    context.saved_tensors, context._raw_saved_tensors = _noting_access(_unpack), _noting_access(_packed)


class _Strides(tuple[int, ...]):
    """Equal to any that give the same addresses, for a tensor of these `sizes`."""

    sizes: Sequence[int]

    def __eq__(self, other: Any) -> bool:
        return all(size == 1 or own == theirs for size, own, theirs in zip(self.sizes, self, other))


def _ignore_unit_strides(tangent_forms: Sequence[Any]) -> None:
    """AOTAutograd copies a gradient whose strides aren't as traced, even if only in a dimension of size 1."""
    for layout in (form.memory_format for form in tangent_forms):
        if layout and layout.stride and 1 in layout.size:
            layout.stride = _Strides(layout.stride)
            layout.stride.sizes = layout.size


def _noting_access(get: Callable[[Any], Any]) -> property:
    @hidden_from_dynamo
    def access(ctx: Any) -> Any:
        ctx.saved_were_seen = True
        return get(ctx)

    return property(access)


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(each if each is None else each.detach() for each in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            "a compiled function does not support double backward: call torch.func.grad inside it instead"
        )


def _refusing_a_second_derivative(ctx: Any, gradients: Sequence[Tensor | None]) -> Any:
    """AOTAutograd ties its refusal only to the saved arguments, so autograd may never come across it."""
    nodes = reachable([ctx])
    leaves = [node.variable for node in nodes if type(node) is torch._C._functions.AccumulateGrad]
    return _Undifferentiable.apply(len(gradients), *gradients, *leaves, *_live_results_of(nodes))


def _live_results_of(nodes: set[Any]) -> Iterator[Tensor]:
    """A node doesn't know its tensors. This search is slow, but noting them would slow every forward."""
    for each in gc.get_objects():
        if issubclass(type(each), Tensor):
            with contextlib.suppress(RuntimeError):
                if each.grad_fn in nodes:  # a view may refuse to tell, once its base has been written to
                    yield each


def _with_subclasses(function: Any) -> Callable[..., Any]:
    """AOTAutograd passes a subclass to and from the graph as its parts, and expects None for neither."""
    run_backward, run_graph, metadata = function.backward, function._backward_impl, function.metadata
    gradient_forms = function.maybe_subclass_metadata.grad_input_metas

    def on_parts(ctx: Any, args: list[Any]) -> Any:
        end = len(args) - metadata.num_backward_tokens
        for form in reversed(metadata.subclass_tangent_meta):
            count = _count_parts(form)
            if args[end - 1] is None:
                args[end - 1 : end] = [None] * count
                end -= 1
            else:
                end -= count
        parts = run_graph(ctx, args)
        ctx.stand_ins = [at for at, part in enumerate(parts) if hasattr(part, _STAND_IN)]
        return parts

    def backward(ctx: Any, *tangents: Any) -> Any:
        gradients = zip(gradient_forms, run_backward(ctx, *tangents))
        absent = lambda form: getattr(form, "flat_tensor_start_idx", None) in ctx.stand_ins
        return tuple(None if absent(form) else gradient for form, gradient in gradients)

    function._backward_impl = staticmethod(on_parts)
    return backward


def _count_parts(form: Any) -> int:
    return sum(map(_count_parts, form.attrs.values())) if isinstance(form, SubclassCreationMeta) else 1


def mark_stand_in(zeros: Tensor) -> None:
    """This result of a backward means None, which a part of a subclass can't be."""
    setattr(zeros, _STAND_IN, True)
