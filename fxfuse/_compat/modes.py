"""The private torch names that named-mode operations need."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental import symbolic_shapes
from torch.fx.experimental.proxy_tensor import make_fx

from fxfuse._compat.storage import bare_kernels

_Function = TypeVar("_Function", bound=Callable[..., Any])
# A dynamic size's value in the call being compiled. Dynamo folds this, and adds no guard.
hint: Callable[[Any], int] = (
    vars(symbolic_shapes).get("optimization_hint") or vars(symbolic_shapes)["size_hint"]
)
is_static = symbolic_shapes.has_static_value
any_autocast = torch._C._is_any_autocast_enabled
is_batched = torch._C._functorch.is_legacy_batchedtensor  # as gradients are under `is_grads_batched`


def folded(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_intercepted() -> bool:
    """Whether something must see each op: a dispatch mode, torch.func, forward-mode AD or jit.trace."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


@contextlib.contextmanager
def faking() -> Iterator[Callable[[Any], Any]]:
    """New tensors are fake, and the caller's modes are set aside. Yields a function from number to symbol."""
    from torch._dynamo.source import ConstantSource
    from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing

    env: Any = symbolic_shapes.ShapeEnv()

    def symbol(number: Any) -> Any:
        source = ConstantSource(f"factor{len(env.backed_var_to_val)}")
        expr = env.create_unspecified_symbol(number, source, symbolic_shapes.DimDynamic.DYNAMIC)
        make = env.create_symfloatnode if isinstance(number, float) else env.create_symintnode
        return make(expr, hint=number, source=source)

    with (
        bare_kernels(),
        torch.inference_mode(False),
        torch.autograd.set_detect_anomaly(False),
        torch.autograd.set_multithreading_enabled(False),
        _disable_saved_tensors_hooks_during_tracing(),  # or a checkpoint around the caller is handed fakes
        FakeTensorMode(shape_env=env),
        enable_python_dispatcher(),
    ):
        yield symbol
    assert not env.replacements, f"tracing fixed a scale factor: {env.replacements}"


def trace(function: Callable[..., Any], arguments: Sequence[Any]) -> fx.GraphModule:
    """Under `faking`: the function as ATen ops, of which none writes in place."""
    assert detect_fake_mode(arguments)
    module = make_fx(function)(*arguments)
    if any(node.target._schema.is_mutable for node in module.graph.nodes if hasattr(node.target, "_schema")):
        with torch.no_grad():
            module = make_fx(torch.func.functionalize(module))(*arguments)
    return module
