"""Finds writes that eager may reject, and that tracing would turn into a valid op followed by a copy."""

import warnings
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import rewriting as compat
from fxfuse._compat.storage import bare_kernels, storage_of
from fxfuse._compat.symbolic import Symbolic
from fxfuse.frontend.capture.overlap import overlaps
from fxfuse.frontend.nodes import all_nodes, run_node, tensors_given, tensors_in, value_of
from fxfuse.frontend.rewrite.canonicalize import TorchCall, call_of, has_tag, written_by
from fxfuse.ir.steps import leaves
from fxfuse.ir.symbolic import hint, stride_hints
from fxfuse.lower.miniature import stand_in


def may_reject_a_write(gm: fx.GraphModule) -> bool:
    for node in all_nodes(gm):
        call = call_of(node)
        if call and _drops_out_integers(node, call):
            return True
        if not call or "::" in call.op or not (call.inplace or "out" in node.kwargs):
            continue
        written = tensors_in([value_of(each) for each in written_by(node, call)])
        if not (written and all(map(compat.is_plain, tensors_given(node)))):
            continue
        if _reads_what_it_writes(node, call, written[0]):
            return True
        if _changes_dtype(node, written) if "out" in node.kwargs else _cannot_cast(node, call, written):
            return True
    return False


def _drops_out_integers(node: fx.Node, call: TorchCall) -> bool:
    """Eager scales its noise in place, in the operand's dtype."""
    return "dropout" in call.op and not all(x.is_floating_point() for x in tensors_in(value_of(node))[:1])


def _is_elementwise(op: str) -> bool:
    return has_tag(op.removeprefix("_foreach_"), "pointwise") and not has_tag(op, "nondeterministic_seeded")


def _reads_what_it_writes(node: fx.Node, call: TorchCall, destination: Tensor) -> bool:
    """As in `x[1:] += x[:-1]`. Eager looks only at dense tensors, and lets each element read itself."""
    given = leaves([call.args[1:] if call.inplace else call.args, {**call.kwargs, "self": None, "out": None}])
    sources = tensors_in(list(map(value_of, given)))
    sources = [x for x in sources if storage_of(x) == storage_of(destination)]
    if not sources or call.op.startswith("_foreach_"):
        return False
    copies = call.op == "copy" or _is_elementwise(call.op)
    if call.op == "setitem":
        index = fx.node.map_arg(node.args[1], value_of)
        if copies := not tensors_in(index):
            with compat.faking(destination), torch.no_grad():
                destination = destination[index]  # type: ignore[index]
        elif not any(x.ndim for x in tensors_in(index)):
            return False  # a tensor that holds the position

    def place(x: Tensor) -> Any:
        return hint(x.storage_offset()), hint(x.numel()), list(stride_hints(x).values())

    others = [x for x in sources if not (copies and place(x) == place(destination))]
    dense = list(filter(compat.is_dense, others))
    return compat.is_dense(destination) and bool(overlaps([destination, *dense], [0]))


def _changes_dtype(node: fx.Node, written: list[Tensor]) -> bool:
    """Whether `out` has another dtype than the result would. Some ops convert to it, and others raise."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
    kwargs = {name: value for name, value in kwargs.items() if name != "out"}  # type: ignore[union-attr]
    try:
        with compat.faking(written[0]), torch.no_grad():
            natural = tensors_in(node.target(*args, **kwargs))  # type: ignore[operator]
    except (RuntimeError, TypeError):  # it is an `out` overload, which can't do without
        return False
    return any(a.dtype != b.dtype for a, b in zip(natural, written))


def _cannot_cast(node: fx.Node, call: TorchCall, written: list[Tensor]) -> bool:
    """As in `integers *= 0.5`. Eager itself is asked, on one element."""
    given = leaves(fx.node.map_arg((node.args, node.kwargs), value_of))
    is_complex = any(x.is_complex() if isinstance(x, Tensor) else isinstance(x, complex) for x in given)
    takes_ones = _is_elementwise(call.op) or call.op in ("cumsum", "cumprod")
    if not takes_ones or (all(x.is_floating_point() for x in written) and not is_complex):
        return False

    def one_element(operand: fx.Node) -> Any:
        if isinstance(x := value_of(operand), Tensor):
            return torch.ones([1] * x.ndim, dtype=x.dtype, device="cpu")
        return stand_in(x) if isinstance(x, Symbolic) else x

    try:
        with bare_kernels(), warnings.catch_warnings(action="ignore"):
            run_node(node, one_element)
    except RuntimeError:
        return True
    return False
