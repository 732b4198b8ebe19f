"""Keeps a traced backward as good as eager's, where autograd records another formula or a fragile one."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import aot
from fxfuse._compat.joint import is_in_backward
from fxfuse.frontend.capture.parts import copy_template
from fxfuse.frontend.nodes import value_of
from fxfuse.frontend.rewrite.canonicalize import call_of
from fxfuse.ir.symbolic import to_size
from fxfuse.lower.nodes import base_of

aten = torch.ops.aten
_SELECTING = aten.max.default, aten.min.default, aten.median.default, aten.nanmedian.default
_SPREADS = aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction
_PRODUCTS = aten.prod.default, aten.prod.dim_int
_STEPS_OF_PROD_BACKWARD = aten.slice.Tensor, aten.cumprod.default, aten.mul.Tensor


def select_gradients(graph: fx.Graph) -> None:
    """On the CPU, the elements that `x.max()` didn't pick get a gradient of zero, whatever arrives.

    Tracing records `picked * (grad / picked.sum())`, which spreads an infinite gradient to them all as NaN.
    """
    for node in graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        if _is_gradient_of_a_selection(node) and node.meta["val"].device.type == "cpu":
            share = node.all_input_nodes[1]
            with graph.inserting_before(node):
                zero = graph.call_function(aten.zeros_like.default, (share,))
            zero.meta = share.meta | {"val": torch.zeros_like(share.meta["val"])}
            node.target, node.args = aten.where.self, (*node.args, zero)


def _made_by(node: fx.Node) -> list[Any]:
    return [each.target for each in node.all_input_nodes]


def _is_gradient_of_a_selection(product: fx.Node) -> bool:
    if _made_by(product) != [aten.logical_or.default, aten.div.Tensor]:
        return False
    picked = product.all_input_nodes[0]
    if _made_by(picked) != [aten.eq.Tensor, aten.logical_and.default]:
        return False
    selected = base_of(picked.all_input_nodes[0].all_input_nodes[-1])
    # The nodes of an op's backward carry its number in autograd's sequence.
    return selected.target in _SELECTING and selected.meta.get("seq_nr") == product.meta.get("seq_nr")


def widen_means(graph: fx.Graph) -> None:
    """On the CPU, the gradient of a float32 variance adds up its mean in float64, as the forward does.

    The gradient is `x - mean`, so far from zero the luck of a sum's order would decide its whole error.
    """
    spreads = {node.meta.get("seq_nr") for node in graph.nodes if node.target in _SPREADS}
    for node in filter(is_in_backward, list(graph.nodes)):
        if node.target in (aten.mean.default, aten.mean.dim) and node.meta.get("seq_nr") in spreads:
            x = node.all_input_nodes[0]
            if x.meta["val"].dtype == torch.float32 and x.meta["val"].device.type == "cpu":
                _replace(node, functools.partial(_wide_mean, node.args[1:]), [x])


def _wide_mean(options: tuple[Any, ...], x: Tensor) -> Tensor:
    total = x.double().sum(*options).float()  # which overflows where eager's does
    return torch.where(total.isinf(), total, x.double().mean(*options).float())


def _replace(node: fx.Node, formula: Callable[..., Tensor], operands: list[fx.Node]) -> None:
    """The node's users get the formula's result in its place. The node itself may be an operand."""
    users = list(node.users)
    template = aot.trace_function(formula, [each.meta["val"] for each in operands])
    with node.graph.inserting_before(node.next):
        copies = copy_template(template, operands, node.meta)
    for user in users:
        user.replace_input_with(node, copies[template.output_node().all_input_nodes[0]])


def divide_products(graph: fx.Graph) -> None:
    """Unless an element is zero, eager's gradient of `prod` is the product divided by each element.

    Tracing records only the formula for zeros, a scan from each end, which overflows and meets NaN elsewhere.
    """
    products = [node for op in _PRODUCTS for node in graph.find_nodes(op="call_function", target=op)]
    if not products:
        return
    steps: dict[tuple[Any, Any], list[fx.Node]] = defaultdict(list)
    for node in filter(is_in_backward, graph.nodes):
        steps[node.meta.get("seq_nr"), node.target].append(node)
    for product in products:
        number = product.meta.get("seq_nr")
        slices, scans, multiplications = (steps[number, op] for op in _STEPS_OF_PROD_BACKWARD)
        if len(slices) == len(scans) == len(multiplications) == 2:
            scanned = multiplications.pop()  # later nodes with no gradient may have the same number
            _choose_formula(product, scanned, x=slices[0].all_input_nodes[0], dim=scans[0].args[1])


def _choose_formula(product: fx.Node, scanned: fx.Node, x: fx.Node, dim: Any) -> None:
    formula = functools.partial(_prod_backward, dim, product.target is aten.prod.default)
    _replace(scanned, formula, [scanned.all_input_nodes[0], x, product, scanned])


def _prod_backward(
    dim: int, is_whole: bool, grad: Tensor, x: Tensor, product: Tensor, scanned: Tensor
) -> Tensor:
    if not is_whole and product.ndim < x.ndim:
        product = product.unsqueeze(dim)
    zeros = (x == 0).sum()
    chosen = torch.where(zeros == 0, grad * (product / x).conj_physical(), scanned)
    if is_whole:
        chosen = torch.where(zeros > 1, 0, chosen)
    return torch.empty_like(scanned).copy_(chosen) if chosen.stride() != scanned.stride() else chosen


def has_product_of_one(gm: fx.GraphModule) -> bool:
    """Eager's gradient divides the element by itself. Tracing records no step that could be mended."""
    for node in gm.graph.nodes:
        if isinstance(result := value_of(node), Tensor) and result.requires_grad and node.all_input_nodes:
            x, call = value_of(node.all_input_nodes[0]), call_of(node)
            if call and call.op == "prod" and to_size(x.numel()) == to_size(result.numel()):
                return True
    return False


def _cumprod_backward(grad: Tensor, x: Tensor, dim: int, result: Tensor) -> Tensor:
    """torch 2.11 traces a formula whose cost is quadratic, and which overflows and meets NaN elsewhere."""
    if torch.is_grad_enabled() or x.numel() <= 1 or x.size(dim) == 1:  # eager's second derivative uses it too
        return aot.native_composite(aten.cumprod_backward.default, grad, x, dim, result)
    x, result = x.conj(), result.conj()
    zeros_so_far = (x == 0).cumsum(dim)
    is_before, is_between = zeros_so_far == 0, zeros_so_far == 1  # the first zero, and it and the second
    before_zero = torch.where(is_before, result * grad, 0).flip(dim).cumsum(dim).flip(dim) / x
    is_first_zero = is_between & (x == 0)
    # The first zero's gradient leaves the zero itself out of each product.
    rest = torch.where(is_between & ~is_first_zero, x, 1).cumprod(dim)
    leading = is_before.sum(dim, keepdim=True)
    start = torch.where(leading == 0, 1, result.gather(dim, (leading - 1).clamp(min=0)))
    at_zero = (rest * torch.where(is_between, grad, 0)).sum(dim, keepdim=True) * start
    return torch.where(is_before, before_zero, torch.where(is_first_zero, at_zero, 0))


BACKWARD_FORMS: dict[Any, Any] = {aten.cumprod_backward.default: _cumprod_backward}
