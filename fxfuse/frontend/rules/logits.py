"""Never build all the logits: a linear that feeds only a cross-entropy runs on a chunk of classes at a time.

The backward computes each chunk again, so it has the true incoming gradient, a loss scale included, before it
rounds anything. Chunks are of classes and not of rows, so each row of the weight's gradient is still one
matmul's, and only the much smaller gradient of the input is a running sum.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.frontend.rewrite.definitions import rule
from fxfuse.frontend.rewrite.facts import Region
from fxfuse.frontend.rewrite.guards import Const, Float, Int, require
from fxfuse.frontend.rewrite.site import on_cuda, worthwhile
from fxfuse.frontend.rules.padding import ALIGNMENT
from fxfuse.frontend.rules.products import gives_float32, product_dtype
from fxfuse.ir.dtypes import HALVES
from fxfuse.ir.symbolic import hint
from fxfuse.lower.barrier import barrier

CHUNKS = 8  # more would free little more memory, and each adds a pass over the input's gradient
TILE = 128  # classes: a chunk is whole tiles of the matmul
# A backward pays with a fourth matmul, so the logits must be a real share of a card's memory. Judgements.
LEAST_BYTES_IN_TRAINING, LEAST_BYTES = 2 << 30, 1 << 29
LEAST_CLASSES_PER_FEATURE = 12  # below this, the float32 sums of the input's gradient take what is saved
_IGNORED = 1  # among one class: neither that class, nor a target that was out of range among more
_DROPPED = -2  # in place of the target of a row that a slice leaves out. No other is below -1

Backward = Callable[[Tensor], Tensor]
_NO_AUTOCAST = Region(grad=False, autocast=())
_library = torch.library.Library("fxfuse", "FRAGMENT")


def _loss(
    form: tuple[str, ...], x: Any, weight: Any, bias: Any, target: Any, ignored: Any, reduction: Any,
    wide: Any, index: Any, shape: Any, last: Any, swapped: Any, order: Any, divisor: Any, factor: Any,
) -> Tensor:  # fmt: skip
    """One way to write it. `form` is what comes between the linear and the loss."""
    steps = {
        "divide": lambda logits: logits / divisor,
        "tanh": lambda logits: logits.tanh(),
        "multiply": lambda logits: logits * factor,
        "cast": lambda logits: logits.to(wide),
        "slice": lambda logits: logits[index],
        "contiguous": lambda logits: logits.contiguous(),
        "view": lambda logits: logits.view(shape),
        "reshape": lambda logits: logits.reshape(shape),
        "flatten": lambda logits: logits.flatten(0, last),
        "transpose": lambda logits: logits.transpose(swapped, 2),
        "permute": lambda logits: logits.permute(order),
    }
    logits = functools.reduce(lambda logits, step: steps[step](logits), form, F.linear(x, weight, bias))
    return F.cross_entropy(logits, target, ignore_index=ignored, reduction=reduction)


_FLAT = [("view",), ("reshape",), ("flatten",)]
_ARRANGEMENTS = [
    *((), *_FLAT, ("transpose",), ("permute",), ("contiguous", "view"), ("slice", "contiguous", "view")),
    *(("slice", *last) for last in (*_FLAT, ("transpose",))),
]
_SCALINGS = [("divide",), ("multiply",), ("divide", "tanh", "multiply")]  # the last is a soft cap
_FORMS = [
    *_ARRANGEMENTS,
    *(("cast", *steps) for steps in _ARRANGEMENTS if steps[:1] != ("contiguous",)),
    *(form for flat in _FLAT for form in ((*flat, "cast"), ("slice", "cast", *flat))),
    ("contiguous", "cast", "view"),
    *((*scaling, *cast, *flat) for scaling in _SCALINGS for cast in ((), ("cast",)) for flat in _FLAT),
]


def _examples(t: Any) -> list[dict[str, Any]]:
    target = torch.tensor([0, 130, -100, 128, 7, 7])
    common = {"weight": t(131, 8), "target": target, "ignored": -100, "wide": torch.float32}
    common |= {"divisor": 3.0, "factor": 3.0}
    flat = {**common, "bias": None, "reduction": "mean", "shape": [-1, 131], "last": 1}
    turned = {**common, "bias": t(131), "reduction": "none", "target": target.view(2, 3), "swapped": 1}
    shifted = {"x": t(2, 4, 8), "index": (slice(None), slice(None, -1))}
    return [
        {**flat, "x": t(6, 8), "bias": t(131), "reduction": "none", "last": 0},
        {**flat, "x": t(2, 3, 8)},
        {**flat, **shifted},
        {**flat, **shifted, "x": t(1, 7, 8)},
        {**turned, "x": t(2, 3, 8), "order": [0, 2, 1]},
        {**turned, **shifted},
    ]


@rule(
    *(functools.partial(_loss, form) for form in _FORMS),
    numerics="reorder",
    exclusive=True,
    examples=_examples,
)
def chunked_cross_entropy(
    x: Float,
    weight: Float,
    bias: Float | None,
    target: Int,
    ignored: int,
    reduction: str,
    wide: torch.dtype | None = None,
    index: Any = None,
    shape: Any = None,
    last: int | None = None,
    swapped: int | None = None,
    order: Any = None,
    divisor: Const | None = None,
    factor: Const | None = None,
) -> Tensor:
    require(x.dim() >= 2 and weight.dim() == 2 and target.dtype is torch.int64)
    (classes, features), dtype = weight.shape, product_dtype(x)
    require(bias is None or bias.shape == (classes,))
    require(all(product_dtype(each) == dtype for each in (weight, bias) if each is not None))
    require(wide is None or torch.promote_types(wide, dtype) == wide)
    require(last in (None, x.dim() - 2) and (shape is None or len(shape) == 2))
    if swapped is None and order is None:
        require(x.dim() == 2 or shape is not None or last is not None, "the classes are not the last dim")
        require(target.dim() == 1)
    else:
        require(x.dim() == 3 and target.dim() == 2 and (swapped == 1 or order == [0, 2, 1]))
    rows, used = x.flatten(0, -2), functools.partial(_used_rows, like=x, index=index)
    require(used(x).numel() == target.numel() * features)
    trains = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (x, weight, bias)
    )
    size = hint(rows.shape[0]) * hint(classes) * dtype.itemsize
    worthwhile(
        lambda site: size >= (LEAST_BYTES_IN_TRAINING if trains else LEAST_BYTES), "the logits are small"
    )
    are_most = hint(classes) >= LEAST_CLASSES_PER_FEATURE * hint(features) and hint(rows.shape[0]) > hint(
        features
    )
    worthwhile(lambda site: are_most or not trains, "the gradients are nearly as large as the logits")
    require(classes > TILE)
    require(dtype not in HALVES or not (trains and on_cuda(x)) or gives_float32(x, dtype))

    # Autocast takes the loss in float32.
    is_cast = dtype != torch.float64 and x.device.type in dict(Region.current().autocast)
    result = torch.promote_types(wide or dtype, torch.float32) if is_cast else wide or dtype
    operands = [None if each is None else each.to(dtype) for each in (rows.contiguous(), weight, bias)]
    every = target.flatten().clamp(min=-1)
    if index is not None:
        places = used(torch.arange(rows.shape[0], device=x.device)[:, None]).flatten()
        every = every.new_full(rows.shape[:1], _DROPPED).scatter(0, places, every)
    picked = torch.ops.fxfuse.log_likelihood.default(
        *operands, every, _edges(int(classes)), result, divisor, factor
    )
    picked = used(picked).reshape(target.shape).unsqueeze(1)
    # As a loss over one class, eager's own op ignores, checks and reduces the targets.
    only = torch.where((target >= 0) & (target < classes), 0, target).masked_fill(target == ignored, _IGNORED)
    return F.nll_loss(picked, only, ignore_index=_IGNORED, reduction=reduction)


def _used_rows(rows: Tensor, like: Tensor, index: Any) -> Tensor:
    """What `logits[index]` keeps of a tensor that has a row for each row of `like`."""
    if index is None:
        return rows
    items = index if isinstance(index, tuple) else (index,)
    require(all(item is ... or isinstance(item, slice) for item in items), "the index is not a plain slice")
    slices = [item for item in items if item is not ...]
    reaches_classes = len(slices) == like.dim() or ... in items[:-1]
    require(not reaches_classes or slices[-1] == slice(None), "it slices the classes")
    return rows.reshape(*like.shape[:-1], rows.shape[-1])[index]


def _edges(classes: int) -> list[int]:
    """The last few classes of an odd count are a chunk of their own, so that all the others are aligned."""
    width = math.ceil(classes / (CHUNKS * TILE)) * TILE
    aligned = classes - classes % ALIGNMENT
    return sorted({*range(0, aligned, width), aligned, classes})


def _scaled(logits: Tensor, divisor: float | None, factor: float | None) -> tuple[Tensor, Backward]:
    """One of `_SCALINGS`, or none, and its backward. Each op rounds, as eager's does."""
    divide = lambda x: x if divisor is None else x / divisor
    multiply = lambda x: x if factor is None else x * factor
    if divisor is None or factor is None:
        return multiply(divide(logits)), lambda grad: divide(multiply(grad))
    capped = divide(logits).tanh()
    return multiply(capped), lambda grad: divide(torch.ops.aten.tanh_backward(multiply(grad), capped))


class _LogLikelihood(torch.autograd.Function):
    """The log-softmax of the scaled `linear(x, weight, bias)` at each target, as a column of `dtype`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, edges: list[int],
        dtype: torch.dtype, divisor: float | None, factor: float | None,
    ) -> Tensor:  # fmt: skip
        statistics = []
        ctx.chunks = functools.partial(_chunks, edges, dtype, divisor, factor)
        with _NO_AUTOCAST.entered():
            for _, logits, is_target, _ in ctx.chunks(x, weight, bias, target):
                # A bias of -inf may hide a whole chunk.
                top = logits.amax(1, keepdim=True).clamp(min=torch.finfo(logits.dtype).min)
                sums = [
                    each.sum(1, keepdim=True) for each in ((logits - top).exp(), logits.where(is_target, 0))
                ]
                statistics.append(list(map(barrier, (top, *sums))))  # or every chunk would be kept
            tops, totals, picks = (torch.cat(each, 1) for each in zip(*statistics))
            top = tops.amax(1, keepdim=True)
            log_total = (totals * (tops - top).exp()).sum(1, keepdim=True).log()
            ctx.save_for_backward(x, weight, bias, target, top, log_total)
            return (picks.sum(1, keepdim=True) - top - log_total).to(dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (x, weight, bias, target, top, log_total) = grads, ctx.saved_tensors
        wants_x, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        of_x, of_weight, of_bias = None, [], []
        with _NO_AUTOCAST.entered():
            x = barrier(x)  # or these matmuls would be taken for the forward's, whose results would be saved
            for rows, logits, is_target, unscale in ctx.chunks(x, weight, bias, target):
                chance = (logits - top - log_total).to(grad.dtype).to(top.dtype).exp()
                of_logits = unscale((grad.where(is_target, 0) - chance * grad).to(grad.dtype).to(x.dtype))
                of_logits = of_logits.where(target[:, None] != _DROPPED, 0)  # even if its logits overflow
                if wants_x:
                    term = _unrounded_product(of_logits, rows)
                    of_x = term if of_x is None else barrier(of_x + term)  # or every term would be kept
                if wants_weight:
                    of_weight.append(of_logits.t() @ x)
                if wants_bias:
                    of_bias.append(of_logits.sum(0))
            joined = (torch.cat(each) if each else None for each in (of_weight, of_bias))
            return None if of_x is None else of_x.to(x.dtype), *joined, *[None] * 5


def _chunks(
    edges: list[int], dtype: torch.dtype, divisor: float | None, factor: float | None,
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor,
) -> Iterator[tuple[Tensor, Tensor, Tensor, Backward]]:  # fmt: skip
    """For each chunk: the weight's rows, softmax's logits, which are targets, and the scaling's backward."""
    for start, stop in itertools.pairwise(edges):
        rows = weight[start:stop]
        logits = F.linear(x, rows, None if bias is None else bias[start:stop])
        logits, unscale = _scaled(logits, divisor, factor)
        is_target = torch.arange(start, stop, device=x.device) == target[:, None]
        yield rows, logits.to(torch.promote_types(dtype, torch.float32)), is_target, unscale


def _unrounded_product(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype not in HALVES:
        return a @ b
    # A CPU has no `out_dtype`.
    return a.float() @ b.float() if a.is_cpu else torch.mm(a, b, out_dtype=torch.float32)


# AOTAutograd traces through this, so each chunk's arithmetic is fused like any other.
_library.define(
    "log_likelihood(Tensor x, Tensor weight, Tensor? bias, Tensor target, int[] edges, ScalarType dtype,"
    " float? divisor, float? factor) -> Tensor"
)
_library.impl("log_likelihood", _LogLikelihood.apply, "CompositeImplicitAutograd")
