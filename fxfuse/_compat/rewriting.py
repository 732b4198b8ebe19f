"""The private torch names that rewriting needs."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._library.triton import set_wrap_triton_enabled
from torch._ops import OpOverload, OpOverloadPacket
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = ["is_dense"]

SET_GRAD = torch._C._set_grad_enabled
ENTER_AUTOCAST, EXIT_AUTOCAST = torch.amp._enter_autocast, torch.amp._exit_autocast
ENTER_INFERENCE = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE = torch.autograd.grad_mode._exit_inference_mode

MODE_CHANGES = (SET_GRAD, ENTER_AUTOCAST, EXIT_AUTOCAST, ENTER_INFERENCE, EXIT_INFERENCE)

# The modules of the functions that stand for an ATen op, or for a few of them.
OP_MODULES = {"torch", "torch.functional", "torch.nn.functional"} | {
    f"torch._C._{name}" for name in ("nn", "special", "linalg", "fft")
}
# Calls after which Dynamo's example values no longer tell the truth about storage, gradients or autocast.
UNTRACKED = (
    "set_",
    "resize_",
    "resize_as_",
    "resize_storage_bytes_",
    "grad",
    "backward",
    "_enter_dual_level",
    "_vmap_increment_nesting",
    "_grad_increment_nesting",
    "_jvp_increment_nesting",
    "set_autocast_enabled",
    "set_autocast_dtype",
)

_LAUNCH_LOCK = threading.RLock()


def registered_name(target: Any) -> str | None:
    """`namespace::name` for an op of the dispatcher, else None."""
    if isinstance(target, OpOverload):
        return target._schema.name
    if isinstance(target, CustomOpDef):
        return target._qualname
    return target._qualified_op_name if isinstance(target, OpOverloadPacket) else None


@functools.cache
def overloads(op: str) -> tuple[tuple[Any, frozenset[torch.Tag]], ...]:
    """The schema and tags of each overload of an op, less `out=` forms and TorchScript's builtins."""
    namespace, _, name = op.rpartition("::")
    packet = getattr(getattr(torch.ops, namespace or "aten"), name, None)
    if not isinstance(packet, OpOverloadPacket):
        return ()
    found = [getattr(packet, overload) for overload in packet.overloads()]
    return tuple(
        (each._schema, frozenset(each.tags))
        for each in found
        if torch._C._dispatch_has_kernel(each.name())
        and (namespace or not any(argument.is_out for argument in each._schema.arguments))
    )


def has_gradient(op: str) -> bool:
    """Whether a custom op has a backward formula, or is made of ops that have."""
    if op in OPDEFS:
        return OPDEFS[op]._backward_fn is not None
    keys = ("Autograd", "AutogradCPU", "AutogradCUDA", "CompositeImplicitAutograd")
    names = [".".join(filter(None, (op, schema.overload_name))) for schema, _ in overloads(op)]
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(name, key) for name in names for key in keys)


def is_plain(value: Any) -> bool:
    """Whether an example value stands for an ordinary strided tensor, of no subclass."""
    return type(value) is FakeTensor and value.layout is torch.strided and not value.is_nested


def storage_id(tensor: torch.Tensor) -> int:
    return torch._C._storage_id(tensor)


def to_fake(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    mode = FakeTensorMode(shape_env=ShapeEnv())
    return [mode.from_tensor(tensor, static_shapes=True) for tensor in tensors]


@contextlib.contextmanager
def faking(like: Any) -> Iterator[None]:
    """Run ops as Dynamo did when it made the example value `like`."""
    env = like.fake_mode.shape_env
    unbacked = env.ignore_fresh_unbacked_symbols() if env else contextlib.nullcontext()
    with like.fake_mode, enable_python_dispatcher(), unbacked:
        yield


def expression(value: Any) -> sympy.Expr:
    return value.node.expr if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) else value


def size_hint(size: int | torch.SymInt) -> int | None:
    """A dynamic size's value in the call being compiled, read with no guard. None if it depends on data."""
    return size if isinstance(size, int) else size.node.hint


def emit_expression(expr: sympy.Expr, sources: Mapping[Any, fx.Node], graph: fx.Graph) -> Any:
    """Add nodes that compute `expr` from the nodes that hold its symbols."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(sources[symbol], tracer) for symbol in expr.free_symbols}
    result = sympy_interp(PythonReferenceAnalysis, proxies, expr)
    return result.node if isinstance(result, fx.Proxy) else result


@contextlib.contextmanager
def triton_launches(handler: Callable[[Any, Callable[[Any], Any]], Any]) -> Iterator[None]:
    """On this thread, `kernel[grid](...)` calls `handler(kernel, launch)`. `launch(kernel)` runs one."""
    if "triton" not in sys.modules:
        yield
        return
    from triton.runtime.jit import KernelInterface

    with _LAUNCH_LOCK, set_wrap_triton_enabled(False):
        thread, original = threading.get_ident(), KernelInterface.__getitem__

        def subscript(kernel: Any, grid: Any) -> Any:
            if threading.get_ident() != thread:
                return original(kernel, grid)
            return lambda *args, **kwargs: handler(
                kernel, lambda chosen: chosen.run(*args, grid=grid, warmup=False, **kwargs)
            )

        KernelInterface.__getitem__ = subscript
        try:
            yield
        finally:
            KernelInterface.__getitem__ = original


def interpreted(kernel: Any) -> Any:
    """A Triton kernel as one that runs on CPU tensors. An autotuned one gets its first configuration."""
    from triton.runtime.autotuner import Autotuner, Heuristics
    from triton.runtime.interpreter import InterpretedFunction

    if isinstance(kernel, Autotuner):
        first = {name: lambda _, value=value: value for name, value in kernel.configs[0].kwargs.items()}
        return Heuristics(interpreted(kernel.fn), kernel.arg_names, first)
    if isinstance(kernel, Heuristics):
        return Heuristics(interpreted(kernel.fn), kernel.arg_names, kernel.values)
    return kernel if isinstance(kernel, InterpretedFunction) else InterpretedFunction(kernel.fn)


def checkpointed_body(gm: fx.GraphModule, node: fx.Node) -> fx.GraphModule | None:
    """The graph that a call of `torch.utils.checkpoint` runs. Its inputs are the node's other arguments."""
    if node.target is not tag_activation_checkpoint:
        return None
    return gm.get_submodule(node.all_input_nodes[0].target)  # type: ignore[arg-type]


def is_real(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or not (is_fake(value) or value.is_meta)
