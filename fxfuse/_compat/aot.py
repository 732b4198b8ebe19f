"""AOTAutograd and the Python dispatcher."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch._decomp
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config
from torch._functorch._aot_autograd import collect_metadata_analysis
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor import config as inductor_config
from torch._ops import OpOverload
from torch.fx.experimental.proxy_tensor import make_fx

from fxfuse._compat.autograd_function import adapting_functions
from fxfuse._compat.autograd_nodes import gating_gradients
from fxfuse._compat.joint import Halves, Joint, draws_inside
from fxfuse._compat.patching import configured, shadowing, wrapping
from fxfuse._compat.rewriting import is_dense
from fxfuse._compat.storage import real_tensors, storage_of
from fxfuse._compat.tensors import parts, without_aliasing_check

# The graph; "inference", "forward" or "backward"; and which arguments are parameters or buffers.
Compiler = Callable[[fx.GraphModule, str, Sequence[int]], Callable[..., Any]]
_KEYS = (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd)
memory_format_of = torch._prims_common.suggest_memory_format
clone_with_strides = torch._prims_common.clone_preserve_strides
upsampled_size = torch._decomp.decompositions.upsample_compute_output_size


def trace(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    prepare: Callable[[fx.GraphModule], None],
    partition: Callable[[Joint], Halves],
    compile_graph: Compiler,
) -> Callable[..., Any]:
    """`prepare` is given an inference graph, and `partition` one that has a backward."""
    static: set[str] = set()  # the names that the forward has for them, which the backward keeps

    def compiler(kind: str, module: fx.GraphModule, _: Any) -> Callable[..., Any]:
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        if kind != "backward":
            metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
            positions = metadata.static_input_indices if metadata else ()
            static.update(names[at] for at in positions if at < len(names))
            if metadata and metadata.bw_donated_idxs:
                # Saved tensors are never overwritten here, so a second backward needn't be refused.
                metadata.bw_donated_idxs.clear()
        if kind == "inference":
            prepare(module)
        run: Any = compile_graph(module, kind, [at for at, name in enumerate(names) if name in static])
        run._boxed_call = True
        return run

    backend = aot_autograd(
        fw_compiler=functools.partial(compiler, "forward"),
        bw_compiler=functools.partial(compiler, "backward"),
        inference_compiler=functools.partial(compiler, "inference"),
        partition_fn=lambda module, example, **kwargs: partition(Joint(module, example, kwargs)),
        keep_inference_input_mutations=True,
    )
    # Eager runs each op's backward in the dtypes of its forward, whatever autocast was on around the call.
    autocast = "off" if config.backward_pass_autocast == "same_as_forward" else config.backward_pass_autocast
    with (
        # Only an empty list of donated buffers allows a second backward, and the setting makes the list.
        configured(config, donated_buffer=True),
        configured(config, force_non_lazy_backward_lowering=True, backward_pass_autocast=autocast),
        configured(config, guess_tangent_strides_as_outputs=_tangents_fit_outputs(gm)),
        # Or an unused random op would be dead code, and a checkpointed one would get a generator of its own.
        configured(inductor_config, fallback_random=True),
        never_dead(draws_inside),
        gating_gradients(),
        adapting_functions(),
        without_aliasing_check(inputs),
        _remaking_written_views(gm),
        _detaching_outputs(),
    ):
        return backend(gm, inputs)


def _tangents_fit_outputs(gm: fx.GraphModule) -> bool:
    """A gradient that is copied to its output's strides loses values if they overlap, as `unfold`'s do."""
    results = (node.meta.get("example_value") for node in gm.graph.output_node().all_input_nodes)
    graded = (x for x in results if isinstance(x, torch.Tensor) and x.requires_grad and not x.is_nested)
    return config.guess_tangent_strides_as_outputs and all(map(is_dense, graded))


def _remaking_written_views(gm: fx.GraphModule) -> contextlib.AbstractContextManager[None]:
    """AOTAutograd remakes a returned view of an argument after the call, unless `split` or its like made it.

    If the argument is written to, that would leave a view of a copy.
    """
    traced = lambda nodes: (part for node in nodes for part in parts(node.meta.get("example_value")))
    arguments = set(map(storage_of, traced(gm.graph.find_nodes(op="placeholder"))))
    if arguments.isdisjoint(map(storage_of, traced(gm.graph.output_node().all_input_nodes))):
        return contextlib.nullcontext()
    is_written = torch._functionalize_has_data_mutation  # type: ignore[attr-defined]
    unless_written = lambda original, view: original(view) and not is_written(view)
    return wrapping(torch, "_functionalize_is_multi_output_view", unless_written)


def _detaching_outputs() -> contextlib.AbstractContextManager[None]:
    """For `return view, view.detach()`, AOTAutograd would apply the view's ops to the view once more."""

    def without_replay(original: Any, **fields: Any) -> Any:
        is_of_an_output = fields["output_type"] is OutputType.alias_of_intermediate_base_is_user_output
        if is_of_an_output and not fields["requires_grad"]:
            fields["view_meta_sequence"] = None
        return original(**fields)

    return wrapping(collect_metadata_analysis, "OutputAliasInfo", without_replay)


@contextlib.contextmanager
def overriding(forms: Mapping[OpOverload, Callable[..., Any] | None]) -> Iterator[None]:
    """While tracing, expand each op as given, or with None as C++ does."""

    def kernels(op: OpOverload) -> dict[Any, Any]:
        others = {key: kernel for key, kernel in op.py_kernels.items() if key not in _KEYS}
        return others | (dict.fromkeys(_KEYS, forms[op]) if forms[op] else {})

    with (
        shadowing(OpOverload, "py_kernels", [(op, kernels(op)) for op in forms]),
        shadowing(OpOverload, "_dispatch_cache", [(op, {}) for op in forms]),
    ):
        yield


def never_dead(is_kept: Callable[[fx.Node], bool]) -> contextlib.AbstractContextManager[None]:
    """Inside, FX keeps these nodes even if their results are unused."""

    def is_impure(original: Any, node: fx.Node, *args: Any, **kwargs: Any) -> bool:
        return is_kept(node) or original(node, *args, **kwargs)

    return wrapping(fx.Node, "is_impure", is_impure)


def native_composite(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    return op._op_dk(_KEYS[0], *args, **kwargs)


@functools.cache
def lost_on_meta() -> dict[OpOverload, Callable[..., Any]]:
    """Composite ops that get no gradient on meta tensors, as a Python meta kernel hides their C++ form."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    names = set(registered("CompositeImplicitAutograd")) - set(registered("Autograd"))
    paths = (name.removeprefix("aten::").partition(".") for name in names if name.startswith("aten::"))
    ops = (getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in paths)
    return {
        op: op.py_kernels.get(_KEYS[0]) or functools.partial(native_composite, op)
        for op in ops
        if torch._C.DispatchKey.Meta in op.py_kernels and _KEYS[1] not in op.py_kernels
    }


def decomposition(op: OpOverload) -> Callable[..., Any]:
    return torch._decomp.get_decompositions([op])[op]


def trace_function(function: Callable[..., Any], traced: Sequence[Any]) -> fx.Graph:
    """The ATen graph of a function, on fake tensors and symbolic numbers from another graph."""
    fake_mode: Any = detect_fake_mode(traced)
    with real_tensors(), fake_mode, torch.no_grad(), torch._C._DisableAutocast():
        # Two arguments may be one object, which tracing would take for one value.
        own = [x.detach() if isinstance(x, torch.Tensor) else x for x in traced]
        with enable_python_dispatcher():
            return make_fx(function)(*own).graph
