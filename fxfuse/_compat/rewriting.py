"""The private torch names that rewriting needs."""

import contextlib
import functools
import logging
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
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, is_fake
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fxfuse._compat.patching import wrapping

is_dense = torch._prims_common.is_non_overlapping_and_dense_or_false
contiguous_strides = torch._prims_common.make_contiguous_strides_for

_FAKE_LOG = logging.getLogger("torch._subclasses.fake_tensor")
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
    "set_", "resize_", "resize_as_", "resize_storage_bytes_",
    "grad", "backward", "_enter_dual_level",
    "_vmap_increment_nesting", "_grad_increment_nesting", "_jvp_increment_nesting",
    "set_autocast_enabled", "set_autocast_dtype",
)  # fmt: skip


def registered_name(target: Any) -> str | None:
    """`namespace::name` for an op of the dispatcher. None for anything else, and for ATen's `out=` forms."""
    if isinstance(target, OpOverload):
        writes_out = target.namespace == "aten" and any(each.is_out for each in target._schema.arguments)
        return None if writes_out else target._schema.name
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


def to_fake(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    mode = FakeTensorMode(shape_env=ShapeEnv())
    return [mode.from_tensor(tensor, static_shapes=True) for tensor in tensors]


@contextlib.contextmanager
def faking(like: Any) -> Iterator[None]:
    """Run ops as Dynamo did when it made the example value `like`."""
    env = like.fake_mode.shape_env
    unbacked = env.ignore_fresh_unbacked_symbols() if env else contextlib.nullcontext()
    thread = threading.get_ident()
    # It logs a traceback for each error that it raises.
    _FAKE_LOG.addFilter(from_elsewhere := lambda record: record.thread != thread)
    try:
        with like.fake_mode, enable_python_dispatcher(), unbacked:
            yield
    finally:
        _FAKE_LOG.removeFilter(from_elsewhere)


@contextlib.contextmanager
def triton_launches(handler: Callable[[Any, Any, tuple, dict[str, Any]], Any]) -> Iterator[None]:
    """On this thread, `kernel[grid](*args, **kwargs)` calls `handler(kernel, grid, args, kwargs)` instead."""
    if "triton" not in sys.modules:
        yield
        return
    from triton.runtime.jit import KernelInterface

    subscript = lambda original, kernel, grid: lambda *args, **kwargs: handler(kernel, grid, args, kwargs)
    with set_wrap_triton_enabled(False), wrapping(KernelInterface, "__getitem__", subscript):
        yield


def emit_expression(expr: sympy.Expr, sources: Mapping[Any, fx.Node], graph: fx.Graph) -> Any:
    """Add nodes that compute `expr` from the nodes that hold its symbols."""
    tracer = fx.proxy.GraphAppendingTracer(graph)
    proxies = {symbol: fx.Proxy(sources[symbol], tracer) for symbol in expr.free_symbols}
    result = sympy_interp(PythonReferenceAnalysis, proxies, expr)
    return result.node if isinstance(result, fx.Proxy) else result


def checkpoints(gm: fx.GraphModule) -> list[tuple[fx.Node, Any]]:
    """Each call of `torch.utils.checkpoint`, and its graph, whose inputs are the call's other arguments."""
    calls = gm.graph.find_nodes(op="call_function", target=tag_activation_checkpoint)
    return [(node, gm.get_submodule(node.args[0].target)) for node in calls]


def is_static(node: fx.Node) -> bool:
    """Whether it is a parameter or a buffer. While Inductor's `freezing` is on, those are attributes."""
    is_marked = bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
    return node.op == "get_attr" or (node.op == "placeholder" and is_marked)


def is_real(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or not (is_fake(value) or value.is_meta)
