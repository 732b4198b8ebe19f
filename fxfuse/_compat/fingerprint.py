"""Text that holds all that decides what AOTAutograd makes of a graph from Dynamo."""

import enum
import logging
from collections.abc import Iterator, Sequence
from types import EllipsisType, NoneType
from typing import Any

import torch
from torch import fx
from torch._functorch import config
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache, check_node_safe
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._sympy.symbol import SymT, symbol_is_type

from fxfuse._compat.storage import storage_of

log = logging.getLogger(__name__)
# The decompositions, fake kernels and gradients of any other op may change while its name stays.
_OPS = (
    "aten.",
    "prims.",
    "fxfuse.barrier",
    "fxfuse.with_gradient_of",
    "fxfuse.restride",
    "fxfuse.log_likelihood",
)
_MODULES = ("torch", "_operator", "operator", "math", "builtins")
# These only call their subgraphs.
_HIGHER_ORDER = ("tag_activation_checkpoint", "autograd_function_apply")
_AUTOCAST = (torch.amp.autocast_mode._enter_autocast, torch.amp.autocast_mode._exit_autocast)
_LITERALS = (
    *(fx.Node, NoneType, EllipsisType, int, float, complex, str, enum.Enum),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_MARKS = ("stack_trace", "custom", "recompute")
# What composite ops and fake kernels ask, in choosing a library for attention, convolutions and norms.
_SWITCHES = """cudnn_enabled cudnn_benchmark cudnn_deterministic mkldnn_enabled nnpack_enabled cpu_capability
    flash_sdp_enabled mem_efficient_sdp_enabled math_sdp_enabled cudnn_sdp_enabled fa3_sdp_enabled
    overrideable_sdp_enabled sdp_priority_order math_sdp_allow_fp16_bf16_reduction linalg_preferred_backend"""


def of(gm: fx.GraphModule, args: Sequence[Any], aot_config: Any) -> str:
    """Raises BypassAOTAutogradCache if the result could depend on anything that can't be written down."""
    context = TracingContext.get()
    _need(isinstance(gm, fx.GraphModule), "it takes a list of arguments")
    _need(not context.fakify_first_call and not context.ddp_optimizer_ctx, "DDP has split it")
    _need(not torch._C._are_functorch_transforms_active(), "it is inside a torch.func transform")
    _need(torch.autograd.forward_ad._current_level < 0, "forward-mode differentiation is on")
    env: Any = context.fake_mode.shape_env  # type: ignore[union-attr]
    facts = [
        (torch.__version__, torch.version.git_version, torch.__file__, torch.compiler.config.cache_key_tag),
        torch._C._dynamo.guards.GlobalStateGuard().__getstate__(),
        (torch.is_inference_mode_enabled(), torch.is_anomaly_enabled(), torch.get_default_device()),
        torch.utils.deterministic.fill_uninitialized_memory,  # type: ignore[attr-defined]
        [getattr(torch._C, f"_get_{name}")() for name in _SWITCHES.split()],
        (torch.backends.opt_einsum.enabled, torch.backends.opt_einsum.strategy),
        [_literal(pair) for pair in config.save_config_portable().items()],
        (aot_config.num_params_buffers, aot_config.static_input_indices),
        aot_config.aot_autograd_arg_pos_to_source,
        # Tiles go by the sizes seen while tracing, and a sum's bits go by its tile.
        (env.backed_var_to_val, env.var_to_range, env.replacements, [guard.expr for guard in env.guards]),
        *_arguments(args),
        *_nodes(gm),
    ]
    return "\n".join(map(repr, facts))


def other_guards() -> int:
    """How many guards there are that a cached entry would not bring back: it has only those on sizes."""
    context: Any = TracingContext.get()
    names = (guard.expr.free_symbols for guard in context.fake_mode.shape_env.guards)
    on_numbers = sum(not all(symbol_is_type(name, SymT.SIZE) for name in each) for each in names)
    return on_numbers + len(context.guards_context.aotautograd_guards)  # these are on shared memory


def _arguments(args: Sequence[Any]) -> Iterator[Any]:
    storages: dict[int, int] = {}
    for x in args:
        if isinstance(x, torch.SymInt):
            yield x
        elif isinstance(x, torch.Tensor):
            _need(type(x) is FakeTensor and x.layout == torch.strided, "an argument isn't a plain tensor")
            yield x.dtype, x.device, x.shape, x.stride(), x.storage_offset(), x.untyped_storage().nbytes()
            yield x.requires_grad, x.is_leaf, x._is_view(), x.is_inference(), x.is_conj(), x.is_neg()
            yield storages.setdefault(storage_of(x), len(storages)), x.is_leaf and x.grad_dtype
        else:
            yield _literal(x)


def _nodes(gm: fx.GraphModule) -> Iterator[Any]:
    _need(not [*gm.parameters(), *gm.buffers()], "it holds tensors")
    for name, module in gm.named_modules():
        _need(isinstance(module, fx.GraphModule), "it holds a module")
        _need("_checkpoint_context_fn" not in module.meta, "a checkpoint has a policy")
        _need(not name.startswith("saved_tensors_hooks"), "saved tensors have hooks")
        yield name
        for node in module.graph.nodes:
            if node.op == "get_attr":
                _need(isinstance(getattr(module, node.target, None), fx.GraphModule), "it holds an object")
            target = _function(node) if node.op == "call_function" else node.target
            yield node.op, node, target, _literal((node.args, node.kwargs, [*map(node.meta.get, _MARKS)]))


def _function(node: fx.Node) -> str:
    target: Any = node.target
    if isinstance(target, OpOverload | OpOverloadPacket | HigherOrderOperator):
        _need(str(target).startswith(_OPS) or str(target) in _HIGHER_ORDER, f"it calls {target}")
        return str(target)
    module = getattr(target, "__module__", None) or ""
    _need(module.partition(".")[0] in _MODULES, f"it calls {target}")
    try:
        if target not in _AUTOCAST:
            check_node_safe(node)
    except BypassAOTAutogradCache:
        _need(False, f"it calls {target}")
    return f"{module}.{target.__qualname__}.{target.__name__}"


def _literal(tree: Any) -> Any:
    """The tree, if its `repr` says all about it."""
    fx.node.map_aggregate(tree, lambda x: _need(isinstance(x, _LITERALS), f"it uses a {type(x).__name__}"))
    return tree


def _need(holds: bool, otherwise: str) -> None:
    if not holds:
        log.info("the graph is not cached: %s", otherwise)
        raise BypassAOTAutogradCache(otherwise)
