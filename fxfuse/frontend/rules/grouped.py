"""Grouped queries: several heads share their keys and values, which models repeat for each of them.

The heads of a group are only more rows of one head's queries, so nothing has to be repeated.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxfuse.frontend.rewrite.definitions import rule
from fxfuse.frontend.rewrite.guards import Bool, Const, Float, require
from fxfuse.frontend.rewrite.site import current_site, on_cuda, worthwhile
from fxfuse.frontend.rules.axes import same
from fxfuse.frontend.rules.costs import nbytes
from fxfuse.frontend.rules.products import product_dtype
from fxfuse.ir.dtypes import HALVES
from fxfuse.ir.symbolic import hint

# What CUDA's flash attention takes on every card that has it, with a backward too: see sdp_utils.cpp.
FLASH_CAPABILITY, FLASH_HEAD = (8, 0), 192
FEW_QUERIES = (
    32  # the CPU's kernel takes at least this many rows at a time, and reads the keys for each block
)

# The ways to repeat each head of [batch, heads, keys, width].
Repeat = Callable[..., Tensor]
_REPEATS: tuple[Repeat, ...] = (
    lambda x, index, spread, merged, count: x[index].expand(spread).reshape(merged),
    lambda x, index, spread, merged, count: x.unsqueeze(2).expand(spread).reshape(merged),
    lambda x, index, spread, merged, count: x.repeat_interleave(count, 1),
)


def _require_repeated_heads(x: Tensor, queries: Tensor, index: Any, spread: Any, merged: Any) -> None:
    """That the pattern's arguments do repeat each head of `x`, until it has as many as the queries."""
    require(x.dim() == queries.dim() == 4 and same(x.shape[0], queries.shape[0]))
    (batch, groups, *rest), heads = x.shape, queries.shape[1]
    require(0 < groups < heads and heads % groups == 0)
    if index is not None:
        is_basic = lambda item: item is None or item is ... or item == slice(None)
        require(isinstance(index, tuple) and not any(isinstance(item, Tensor) for item in index))
        require(all(map(is_basic, index)) and x[index].shape == (batch, groups, 1, *rest))
    if spread is not None:
        repeated = x.unsqueeze(2).expand(spread)
        require(repeated.shape == (batch, groups, heads // groups, *rest))
        require(repeated.reshape(merged).shape == (batch, heads, *rest))


def _folded(x: Tensor, groups: int) -> Tensor:
    """[batch, heads, rows, width], with the rows of each group's heads one after the other."""
    batch, heads, rows, width = x.shape
    return x.reshape(batch, groups, heads // groups * rows, width)


def _unfolded(x: Tensor, like: Tensor) -> Tensor:
    return x.reshape(*like.shape[:-1], x.shape[-1])


def _attend(
    repeat: Repeat, q: Any, k: Any, v: Any, mask: Any, causal: Any, scale: Any, index: Any, k_spread: Any,
    k_merged: Any, v_spread: Any, v_merged: Any, count: Any,
) -> Tensor:  # fmt: skip
    k, v = repeat(k, index, k_spread, k_merged, count), repeat(v, index, v_spread, v_merged, count)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)


def _repetition(*prefixes: str) -> dict[str, Any]:
    shapes = {"spread": [2, 2, 3, -1, -1], "merged": [2, 6, 7, 8]}
    named = {prefix + name: shape for prefix in prefixes for name, shape in shapes.items()}
    return {**named, "index": (slice(None), slice(None), None), "count": 3}


def _attention_examples(t: Any) -> list[dict[str, Any]]:
    common = {
        "k": t(2, 2, 7, 8),
        "v": t(2, 2, 7, 8),
        "scale": None,
        "causal": False,
        **_repetition("k_", "v_"),
    }
    return [
        {**common, "q": t(2, 6, 1, 8), "mask": t(2, 1, 1, 7)},
        {**common, "q": t(2, 6, 3, 8), "mask": torch.ones(3, 7, dtype=torch.bool).tril(4), "scale": 0.25},
        {**common, "q": t(2, 6, 7, 8), "mask": None, "causal": True},
    ]


@rule(
    *(functools.partial(_attend, repeat) for repeat in _REPEATS),
    numerics="reorder",
    exclusive=True,
    examples=_attention_examples,
)
def grouped_attention(
    q: Float,
    k: Float,
    v: Float,
    mask: Float | Bool | None,
    causal: bool,
    scale: Const | None,
    index: Any = None,
    k_spread: Any = None,
    k_merged: Any = None,
    v_spread: Any = None,
    v_merged: Any = None,
    count: int | torch.SymInt | None = None,
) -> Tensor:
    _require_repeated_heads(k, q, index, k_spread, k_merged)
    _require_repeated_heads(v, q, index, v_spread, v_merged)
    require(k.shape[1] == v.shape[1] and count in (None, q.shape[1] // k.shape[1]))
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    if on_cuda(q):
        # Only flash attention is sure to take groups. The other kernel's backward has a block for each head.
        folds = not _has_flash_kernel(q, k, v, mask, causal)
        require(not (folds and (causal or trains)), "attention would fall to a slower kernel")
    else:
        require(not trains or product_dtype(q) not in HALVES, "a group's gradients would be added in half")
        folds = not causal and hint(q.shape[2]) < FEW_QUERIES
    if folds:
        return _attend_folded(q, k, v, mask, scale)
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True)


@rule(
    lambda q, k, v, mask, scale: F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True),
    numerics="reorder",
    examples=lambda t: _attention_examples(t)[:2],
)
def fold_query_groups(q: Float, k: Float, v: Float, mask: Float | Bool | None, scale: Const | None) -> Tensor:
    """The CPU's kernel would read a group's keys and values again for each of its heads."""
    for x in (k, v):
        _require_repeated_heads(x, q, None, None, None)
    require(k.shape[1] == v.shape[1] and not on_cuda(q) and hint(q.shape[2]) < FEW_QUERIES)
    require(not (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))))
    return _attend_folded(q, k, v, mask, scale)


def _has_flash_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> bool:
    site = current_site()
    if site and any("sdpa_kernel" in str(node.target) for node in site.facts.graph.nodes):
        return False  # the function chooses its own kernels
    if q.is_cuda and (torch.version.hip or torch.cuda.get_device_capability(q.device) < FLASH_CAPABILITY):
        return False
    is_built = not q.is_cuda or torch.backends.cuda.is_flash_attention_available()
    if not (is_built and torch.backends.cuda.flash_sdp_enabled()):
        return False
    fits = q.shape[3] == v.shape[3] <= FLASH_HEAD and all(x.stride(3) == 1 for x in (q, k, v))
    is_square = same(q.shape[2], k.shape[2])
    return fits and mask is None and product_dtype(q) in HALVES and (is_square or not causal)


def _attend_folded(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    (_, heads, rows, _), groups = q.shape, k.shape[1]
    added = 0.0  # bytes, that are written and then read
    if mask is not None:
        require(2 <= mask.dim() <= 4)
        before = nbytes(mask) / mask.itemsize
        mask = mask if mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]
        if mask.shape[1] != 1:
            mask = _folded(mask.expand(-1, -1, rows, -1), groups)
        elif mask.shape[2] != 1:
            mask = _folded(mask.expand(-1, heads // groups, -1, -1), 1)
        added = (nbytes(mask) / mask.itemsize - before) * q.itemsize  # attention makes a float mask of it
    spared = (nbytes(k) + nbytes(v)) * hint(heads // groups)
    worthwhile(lambda site: added < spared, "the repeated mask would be larger than the keys and values")
    if on_cuda(q) and rows != 1:  # its result has each row's heads together, so a launch must unfold it
        pays = lambda site: 2 * (spared - added - nbytes(q)) > site.backend.hardware.launch_bytes
        worthwhile(pays, "copying the result would cost more than repeating the keys and values")
    return _unfolded(F.scaled_dot_product_attention(_folded(q, groups), k, v, mask, scale=scale), q)


def _scores(repeat: Repeat, a: Any, k: Any, index: Any, spread: Any, merged: Any, count: Any) -> Tensor:
    return a @ repeat(k, index, spread, merged, count).transpose(2, 3)


def _mixture(repeat: Repeat, a: Any, v: Any, index: Any, spread: Any, merged: Any, count: Any) -> Tensor:
    return a @ repeat(v, index, spread, merged, count)


@rule(
    *(functools.partial(product, repeat) for product in (_scores, _mixture) for repeat in _REPEATS),
    numerics="reorder",
    exclusive=True,
    examples=lambda t: [
        {"a": t(2, 6, 3, 8), "k": t(2, 2, 7, 8), **_repetition("")},
        {"a": t(2, 6, 3, 7), "v": t(2, 2, 7, 8), **_repetition("")},
    ],
)
def grouped_matmul(
    a: Float,
    k: Float | None = None,
    v: Float | None = None,
    index: Any = None,
    spread: Any = None,
    merged: Any = None,
    count: int | torch.SymInt | None = None,
) -> Tensor:
    """Either matmul of attention that is written by hand."""
    shared = v if k is None else k
    assert shared is not None
    _require_repeated_heads(shared, a, index, spread, merged)
    require(count in (None, a.shape[1] // shared.shape[1]))
    return _unfolded(_folded(a, shared.shape[1]) @ (shared if k is None else shared.mT), a)
