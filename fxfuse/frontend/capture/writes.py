"""In-place ops that AOTAutograd would get wrong in making them functional."""

from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat.aten import name_of
from fxfuse._compat.rewriting import is_plain
from fxfuse._compat.storage import shares_memory, storage_of
from fxfuse.frontend.capture.overlap import may_overlap
from fxfuse.frontend.capture.strides import is_row_major
from fxfuse.frontend.nodes import graph_modules, tensors_given, tensors_in, value_of
from fxfuse.frontend.rewrite.canonicalize import call_of, has_tag, written_by
from fxfuse.ir.symbolic import is_expanded, to_size

_KEEP_STRIDES = ("setitem", "copy", "index_put", "zero", "fill", "requires_grad")
_KEEP_ORDER = ("add", "sub", "mul")  # of the dimensions that are longer than 1


def keep_layouts(gm: fx.GraphModule) -> None:
    """`x.index_copy_(...)` would take the layout of `x.index_copy(...)`. A copy into `x` keeps its own."""
    graph = gm.graph
    given = {storage_of(x) for node in graph.find_nodes(op="placeholder") for x in _plain_results(node)}
    # A row-major argument, such as a cache, stays so. A copy would keep it from being updated in place.
    is_safe = lambda x: storage_of(x) in given and is_row_major(x)
    risky = [node for node in graph.nodes if _may_lose_layout(node) and not is_safe(value_of(node))]
    for node in risky:
        target, traced, users = node.args[0], value_of(node), list(node.users)
        with graph.inserting_before(node):
            clone = graph.call_method("clone", (target,))
        with graph.inserting_after(node):
            back = graph.call_method("copy_", (target, node))
        back.meta, node.meta["example_value"] = dict(node.meta), traced.clone()
        clone.meta = dict(node.meta)
        node.update_arg(0, clone)
        for user in users:
            user.replace_input_with(node, back)
    if risky:
        gm.recompile()


def order_foreach_writes(gm: fx.GraphModule) -> None:
    """In eager, each position of an in-place `_foreach` sees the writes of those before it.

    Tracing would read all the lists first. Where that could show, each position becomes a call of its own.
    """
    for module in graph_modules(gm):
        graph = module.graph
        aliased = [node for node in graph.nodes if _is_foreach_write(node) and _positions_overlap(node)]
        for node in aliased:
            written = _arguments(node)[0]
            with graph.inserting_before(node):
                for at in range(len(written)):
                    args = tuple(_at_position(each, at) for each in node.args)
                    kwargs = {name: _at_position(each, at) for name, each in node.kwargs.items()}
                    graph.create_node(node.op, node.target, args, kwargs).meta = dict(node.meta)
            for user in list(node.users):  # the call returns its first list, which Dynamo unpacks
                user.replace_all_uses_with(written[user.args[1]])
                graph.erase_node(user)
            graph.erase_node(node)
        if aliased:
            module.recompile()


def _is_foreach_write(node: fx.Node) -> bool:
    call = call_of(node) if name_of(node.target).startswith("_foreach_") else None  # most calls end here
    return call is not None and call.inplace


def _arguments(node: fx.Node) -> list[Any]:
    """The list that a `_foreach` call writes to, and then the rest."""
    named = sorted(node.kwargs.items(), key=lambda item: item[0] != "self")
    return [*node.args, *(value for _, value in named)]


def _may_record_a_gradient(node: fx.Node) -> bool:
    """A written view's example may not show the gradient that it gets from another operand."""
    written = [value_of(each) for each in _arguments(node)[0]]
    read = (x for x in tensors_given(node) if not any(x is each for each in written))
    return any(x.grad_fn for x in written) or any(x.requires_grad for x in read)


def _positions_overlap(node: fx.Node) -> bool:
    operands: list[Any] = []
    positions: list[int | None] = []  # None for an operand that every position reads
    for argument in (arguments := _arguments(node)):
        is_list = isinstance(argument, list | tuple)
        operands += argument if is_list else [argument]
        positions += range(len(argument)) if is_list else [None]
    pairs = may_overlap(operands, range(len(arguments[0])))
    return any(positions[a] != positions[b] for a, b in pairs)


def _at_position(argument: Any, at: int) -> Any:
    if isinstance(argument, list | tuple):
        return [argument[at]]
    if isinstance(traced := value_of(argument), Tensor) and traced.ndim == 1:  # a number for each position
        part = argument.graph.call_method("narrow", (argument, 0, at, 1))
        part.meta = argument.meta | {"example_value": traced.narrow(0, at, 1)}
        return part
    return argument


def _plain_results(node: fx.Node) -> list[Tensor]:
    return list(filter(is_plain, tensors_in(value_of(node))))


def _may_lose_layout(node: fx.Node) -> bool:
    traced = value_of(node)
    if not (isinstance(traced, Tensor) and node.args and value_of(node.args[0]) is traced):
        return False
    if not (is_plain(traced) and (call := call_of(node)) and call.inplace):
        return False
    if call.op in _KEEP_STRIDES or has_tag(call.op + "_", "inplace_view"):
        return False
    if traced.ndim > 1 and 1 in map(to_size, traced.shape):  # any operand may decide such a stride
        return not all(map(is_row_major, filter(is_plain, tensors_given(node))))
    unary = len(node.all_input_nodes) == 1 and has_tag(call.op, "pointwise") and call.op != "mvlgamma"
    return not (unary or call.op in _KEEP_ORDER or traced.is_contiguous())


def writes_untraceably(gm: fx.GraphModule) -> bool:
    """A write through `unfold` would zero what the windows skip, and one through `expand` has no inverse.

    One through `detach` would give wrong gradients, and so would `as_strided_`. Eager's gradient of a
    `_foreach` whose positions overlap is not that of its values.
    """
    windows: set[fx.Node] = set()
    for node in gm.graph.nodes:
        results, call = _plain_results(node), call_of(node)
        if windows and not windows.isdisjoint(written_by(node, call)):
            return True
        if _is_foreach_write(node) and _may_record_a_gradient(node) and _positions_overlap(node):
            return True
        op = call.op if call else None
        detaches = op == "detach" or (op == "view" and any(isinstance(x, torch.dtype) for x in node.args))
        # A detached tensor has a gradient only after such a write.
        if (detaches or node.target == "as_strided_") and results and results[0].grad_fn:
            return True
        sources = [x for each in node.all_input_nodes if each in windows for x in _plain_results(each)]
        derived = any(shares_memory(a, b) for a in results for b in sources)
        if derived or op == "unfold" or any(map(is_expanded, results)):
            windows.add(node)
    return False
