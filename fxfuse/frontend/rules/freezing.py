"""Rules that move work onto the weights. They run only under `freeze`, which does that work once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from fxfuse._compat.rewriting import is_static
from fxfuse.frontend.nodes import tensors_given, tensors_in, value_of
from fxfuse.frontend.rewrite.definitions import rule
from fxfuse.frontend.rewrite.facts import Kind
from fxfuse.frontend.rewrite.guards import Const, Float, require
from fxfuse.frontend.rewrite.site import Site, on_cuda, worthwhile
from fxfuse.ir.dtypes import FLOATS
from fxfuse.ir.steps import reachable

_ByRank = dict[int, Callable[..., Tensor]]  # that of their weights
_CONVOLUTIONS: _ByRank = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
_TRANSPOSED: _ByRank = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}


def _require_frozen(*tensors: Tensor | None) -> None:
    is_inference = lambda site: (
        not any(x.requires_grad for x in tensors_given(site.facts.graph.output_node()))
    )
    worthwhile(is_inference, "only an inference graph is frozen")
    frozen = lambda site: all(_is_frozen(site, site.node(x)) for x in tensors if x is not None)
    worthwhile(frozen, "a weight depends on more than float parameters and buffers, or is written to")


def _is_frozen(site: Site, node: fx.Node) -> bool:
    def is_fixed(node: fx.Node) -> bool:
        is_plain_op = site.facts.info[node].kind is Kind.PURE and "::" not in site.facts.op(node)
        # A quantised weight is better read as it is.
        is_weight = is_static(node) and all(x.dtype in FLOATS for x in tensors_in(value_of(node)))
        return (is_weight or is_plain_op) and not any(x.last_write for x in site.facts.storages(node))

    return all(map(is_fixed, reachable([node], lambda node: node.all_input_nodes)))


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def _folded(
    w: Tensor,
    b: Tensor | None,
    mean: Tensor,
    var: Tensor,
    gain: Tensor | None,
    shift: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """The weight and bias of a layer that gives what this one and its batch norm do."""
    require(all(x is None or x.shape == w.shape[:1] for x in (b, mean, var, gain, shift)))
    wide = torch.promote_types(w.dtype, torch.float32)
    scale = (_cast(var, wide) + eps).rsqrt()
    scale = scale if gain is None else scale * gain
    bias = (-_cast(mean, wide) if b is None else _cast(b, wide) - mean) * scale
    bias = bias if shift is None else bias + shift
    return _cast(w * scale.view(-1, *[1] * (w.dim() - 1)), w.dtype), _cast(bias, w.dtype)


def _normalized(convolve: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def pattern(x, w, b, stride, padding, dilation, groups, mean, var, gain, shift, momentum, eps, extra):  # type: ignore
        rest = (extra, groups, dilation) if convolve in _TRANSPOSED.values() else (dilation, groups)
        y = convolve(x, w, b, stride, padding, *rest)
        return F.batch_norm(y, mean, var, gain, shift, False, momentum, eps)

    return pattern


def _norms(t: Any) -> list[dict[str, Any]]:
    statistics = {"mean": t(4), "var": t(4, values=lambda x: x.abs() + 0.1), "momentum": 0.1, "eps": 1e-5}
    return [statistics | dict.fromkeys(("b", "gain", "shift"), each) for each in (t(4), None)]


@rule(
    *map(_normalized, [*_CONVOLUTIONS.values(), *_TRANSPOSED.values()]),
    numerics="relaxed",
    exclusive=True,
    examples=lambda t: [
        {"x": t(2, 6, *[5] * rank), "w": t(*channels, *[3] * rank), "groups": groups, **norm}
        | {"stride": [2] * rank, "padding": [1] * rank, "dilation": [1] * rank, "extra": [1] * rank}
        for rank in (1, 2, 3)
        for channels, groups in (((4, 3), 2), ((6, 4), 1))
        for norm in _norms(t)
    ],
)
def batch_norm_into_conv(
    x: Float,
    w: Float,
    b: Float | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    mean: Float,
    var: Float,
    gain: Float | None,
    shift: Float | None,
    momentum: Any,
    eps: Const,
    extra: Any = None,  # a transposed convolution's output padding
) -> Tensor:
    require(x.dim() == w.dim(), "with no batch, the norm is not along the channels")
    _require_frozen(w, b, mean, var, gain, shift)
    if extra is None:
        weight, bias = _folded(w, b, mean, var, gain, shift, eps)
        op, rest = _CONVOLUTIONS[w.dim()], [dilation, groups]
    else:
        require(groups == 1, "no dim of the weight has all of the result's channels")
        weight, bias = _folded(w.transpose(0, 1), b, mean, var, gain, shift, eps)
        op, weight, rest = _TRANSPOSED[w.dim()], weight.transpose(0, 1), [extra, groups, dilation]
    convolve = lambda bias: op(x, weight, bias, stride, padding, *rest)
    if not on_cuda(x):
        return convolve(bias)
    # cuDNN's convolution adds its bias in a launch of its own. Here it can join the kernel that follows.
    y = convolve(None)
    return y + _cast(bias, y.dtype).view(-1, *[1] * (w.dim() - 2))


def _normalized_rows(x, w, b, mean, var, gain, shift, momentum, eps, last):  # type: ignore
    """A norm of tokens, which takes the batch's and the sequence's dims as one."""
    y = F.linear(x, w, b)
    return F.batch_norm(y.flatten(0, last), mean, var, gain, shift, False, momentum, eps).reshape_as(y)


@rule(
    lambda x, w, b, mean, var, gain, shift, momentum, eps: F.batch_norm(
        F.linear(x, w, b), mean, var, gain, shift, False, momentum, eps
    ),
    _normalized_rows,
    numerics="relaxed",
    exclusive=True,
    examples=lambda t: [
        {"x": t(*rows, 6), "w": t(4, 6), "last": 1, **norm} for rows in ([5], [2, 3]) for norm in _norms(t)
    ],
)
def batch_norm_into_linear(
    x: Float,
    w: Float,
    b: Float | None,
    mean: Float,
    var: Float,
    gain: Float | None,
    shift: Float | None,
    momentum: Any,
    eps: Const,
    last: int = 0,
) -> Tensor:
    require(w.dim() == 2 and x.dim() == last + 2, "the norm is not along the linear's outputs")
    _require_frozen(w, b, mean, var, gain, shift)
    return F.linear(x, *_folded(w, b, mean, var, gain, shift, eps))


@rule(
    lambda x, a, p, b, q: (F.linear(x, a, p), F.linear(x, b, q)),
    numerics="reorder",
    priority=-1,  # a rule that shrinks one of them saves more
    examples=lambda t: [
        {"x": t(5, 12), "a": t(3, 12), "p": p, "b": t(4, 12), "q": q} for p, q in ((t(3), t(4)), (t(3), None))
    ],
)
def sibling_linears(x: Float, a: Float, p: Float | None, b: Float, q: Float | None) -> Sequence[Tensor]:
    require(a.dim() == b.dim() == 2 and all(each is None or each.dtype == a.dtype for each in (p, b, q)))
    require((p is None or p.shape == a.shape[:1]) and (q is None or q.shape == b.shape[:1]))
    _require_frozen(a, p, b, q)
    biases = [w.new_zeros(w.shape[0]) if bias is None else bias for w, bias in ((a, p), (b, q))]
    both = F.linear(x, torch.cat([a, b]), None if p is q is None else torch.cat(biases))
    return both.split([a.shape[0], b.shape[0]], -1)
