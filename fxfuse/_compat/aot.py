"""AOTAutograd, its partitioner's scaffolding, and the Python dispatcher."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any
from unittest import mock

import torch
import torch._decomp
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config, partitioners
from torch._functorch._aot_autograd.descriptors import PlainAOTInput, PlainAOTOutput, SubclassGetAttrAOTOutput
from torch._guards import TracingContext, detect_fake_mode
from torch._inductor import config as inductor_config
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from fxfuse._compat.aten import is_random
from fxfuse._compat.autograd_function import adapting_functions
from fxfuse._compat.autograd_nodes import gating_gradients, is_tangent
from fxfuse._compat.storage import real_tensors, tree_leaves

# The graph; "inference", "forward" or "backward"; and which arguments are parameters or buffers.
Compiler = Callable[[fx.GraphModule, str, Sequence[int]], Callable[..., Any]]
# A joint graph, the nodes that its forward needs and those that need a gradient, to the nodes to save.
Chooser = Callable[[fx.Graph, set[fx.Node], set[fx.Node]], list[fx.Node]]
Halves = tuple[fx.GraphModule, fx.GraphModule]
_HALF, _IN_BACKWARD = "partitioner_tag", "fxfuse_in_backward"  # keys of a node's meta
_KEYS = (torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd)
graph_module = _LazyGraphModule  # it writes its code only if it is run
nested_region = torch.ops.higher_order.invoke_subgraph
memory_format_of = torch._prims_common.suggest_memory_format
clone_with_strides = torch._prims_common.clone_preserve_strides
upsampled_size = torch._decomp.decompositions.upsample_compute_output_size


def trace(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    prepare: Callable[[fx.GraphModule], None],
    partition: Callable[[fx.GraphModule, int, Callable[[Chooser], Halves]], Halves],
    compile_graph: Compiler,
) -> Callable[..., Any]:
    """`prepare` gets an inference graph. `partition` gets a joint one, the number of its outputs that are
    the forward's, and a function that splits it.
    """
    static: set[str] = set()  # the names that the forward has for them, which the backward keeps

    def compiler(kind: str, module: fx.GraphModule, _: Any) -> Callable[..., Any]:
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        if kind != "backward":
            metadata = getattr(TracingContext.try_get(), "fw_metadata", None)
            static.update(
                names[at] for at in (metadata.static_input_indices if metadata else ()) if at < len(names)
            )
            if metadata and metadata.bw_donated_idxs:
                # Saved tensors are never overwritten here, so a second backward needn't be refused.
                metadata.bw_donated_idxs.clear()
        if kind == "inference":
            prepare(module)
        run: Any = compile_graph(module, kind, [at for at, name in enumerate(names) if name in static])
        run._boxed_call = True
        return run

    def partition_joint(joint: fx.GraphModule, joint_inputs: Any, **kwargs: Any) -> Any:
        for node in joint.graph.nodes:  # those of a custom backward have no tag
            in_forward = node.meta.get(_HALF) in ("is_forward", "must_be_in_forward")
            node.meta[_IN_BACKWARD] = node.op == "call_function" and not in_forward
        return partition(
            joint, kwargs["num_fwd_outputs"], functools.partial(_split, joint, joint_inputs, kwargs)
        )

    backend = aot_autograd(
        fw_compiler=functools.partial(compiler, "forward"),
        bw_compiler=functools.partial(compiler, "backward"),
        inference_compiler=functools.partial(compiler, "inference"),
        partition_fn=partition_joint,
        keep_inference_input_mutations=True,
    )
    # Eager runs each op's backward in the dtypes of its forward, whatever autocast was on around the call.
    autocast = "off" if config.backward_pass_autocast == "same_as_forward" else config.backward_pass_autocast
    with (
        # Only an empty list of donated buffers allows a second backward, and the setting makes the list.
        config.patch(
            donated_buffer=True, force_non_lazy_backward_lowering=True, backward_pass_autocast=autocast
        ),
        # FX asks this setting whether an unused random op is dead code.
        inductor_config.patch(fallback_random=True),
        gating_gradients(),
        adapting_functions(),
    ):
        return backend(gm, inputs)


def _split(joint: fx.GraphModule, joint_inputs: Any, kwargs: dict[str, Any], choose_saved: Chooser) -> Halves:
    by_budget, reorder = (
        partitioners.choose_saved_values_set,
        partitioners.reordering_to_mimic_autograd_engine,
    )

    def saved(graph: fx.Graph, found: Any, memory_budget: float = 1) -> list[fx.Node]:
        if memory_budget < 1:  # the user has asked torch to trade time for memory
            return by_budget(graph, found, memory_budget)
        return choose_saved(graph, set(found.required_fw_nodes), set(found.required_bw_nodes))

    # The partitioner puts a draw in each half that has its operands. It belongs in the one that made it.
    draws = [node for node in joint.graph.nodes if is_random(node.target) and is_in_backward(node)]
    for node in draws:
        node.meta[_HALF] = "must_be_in_backward"

    def reordered(backward: fx.GraphModule) -> fx.GraphModule:
        """That delays recomputation, but also drops or swaps the draws that precede any use of a gradient."""
        early = takewhile(lambda node: not any(map(is_tangent, node.all_input_nodes)), backward.graph.nodes)
        return (
            backward if {node.name for node in early} & {node.name for node in draws} else reorder(backward)
        )

    with (
        # A checkpointed random op would otherwise draw from a generator of its own.
        config.patch(cse=False, graphsafe_rng_functionalization=False),
        mock.patch.multiple(
            partitioners, choose_saved_values_set=saved, reordering_to_mimic_autograd_engine=reordered
        ),
    ):
        forward, backward = partitioners.min_cut_rematerialization_partition(joint, joint_inputs, **kwargs)
    backward.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=is_in_backward(node)))
    backward.recompile()
    return forward, backward


def has_subgraphs(op: Any) -> bool:
    return isinstance(op, HigherOrderOperator)


def is_in_backward(node: fx.Node) -> bool:
    """Whether eager runs this node of a joint graph in the backward."""
    return node.meta.get(_IN_BACKWARD, False)


def written_in_backward(graph: fx.Graph) -> list[fx.Node]:
    """The placeholders that a custom backward writes to."""
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
    targets = (node.args[0] for node in writes if is_in_backward(node))
    return [node for node in targets if node.op == "placeholder"]


def nodes_at(joint: fx.Graph, arguments: Sequence[int], results: Sequence[int]) -> list[Any]:
    """Those that stand for the arguments and results at these positions of Dynamo's graph."""
    wanted = {*map(PlainAOTInput, arguments), *map(PlainAOTOutput, results)}
    output = joint.output_node()
    described = [(node, node.meta.get("desc")) for node in joint.find_nodes(op="placeholder")]
    described += zip(tree_leaves(output.args), output.meta.get("desc", ()))
    return [node for node, description in described if description in wanted]


def parts_of_subclasses(output: fx.Node) -> list[int]:
    """The positions of the results that AOTAutograd will wrap in a tensor subclass."""
    descriptions = enumerate(output.meta.get("desc", ()))
    return [at for at, each in descriptions if isinstance(each, SubclassGetAttrAOTOutput)]


def meta_for_saved_copy(node: fx.Node) -> dict[str, Any]:
    """AOTAutograd has sorted the saved tensors by whether their versions are checked."""
    return {
        key: node.meta[key] for key in ("stack_trace", "saved_tensor_with_no_vc_check") if key in node.meta
    }


@contextlib.contextmanager
def overriding(forms: Mapping[OpOverload, Callable[..., Any] | None], meta: bool = False) -> Iterator[None]:
    """While tracing, expand each op as given, or with None as C++ does. With `meta`, give its layout."""
    keys = (torch._C.DispatchKey.Meta,) if meta else _KEYS
    before = {op: dict(op.py_kernels) for op in forms}
    try:
        for op, form in forms.items():
            for key in keys:
                op.py_kernels.pop(key, None)
            op.py_kernels.update(dict.fromkeys(keys, form) if form else {})
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in before.items():
            op.py_kernels.clear()
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()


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


def must_recompute(node: fx.Node) -> bool:
    return partitioners.must_recompute(node)


def must_save(node: fx.Node) -> bool:
    return node.meta.get("recompute") == torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE
