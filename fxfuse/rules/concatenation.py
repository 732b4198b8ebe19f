"""A concatenation along the axis that a contraction sums over need never be built.

    cat([a, b], 1) @ w  ==  a @ w[:k] + b @ w[k:]

In these rules an operand is a tensor, or the list of tensors that a `cat` joins along `a_dim` or `b_dim`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, cat
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfuse._compat.symbolic import size_hint
from fxfuse.ir.dtypes import HALVES
from fxfuse.rewrite.definitions import rule
from fxfuse.rewrite.facts import tensors_in, value_of
from fxfuse.rewrite.guards import Const, Dim, Float, require
from fxfuse.rewrite.site import Site, current_site, worthwhile
from fxfuse.rules.costs import call_bytes, fuses, nbytes

Operand = Float | list[Float]
# Each partial sum is rounded. The error is 1.5 times eager's at 3 parts and 2.1 at 8, and 2 is promised.
MAX_HALF_PARTS = 4
# cuBLAS needs 16-byte alignment for its fastest half-precision kernels (NVIDIA's matmul performance guide).
HALF_ALIGNMENT = 8


def _either_or_both(op: Callable[..., Tensor]) -> list[Callable[..., Tensor]]:
    """Patterns for `op(a, b, bias)` with a cat as either operand or both."""
    return [
        lambda a, a_dim, b, b_dim, bias: op(cat(a, a_dim), cat(b, b_dim), bias),
        lambda a, a_dim, b, bias: op(cat(a, a_dim), b, bias),
        lambda a, b, b_dim, bias: op(a, cat(b, b_dim), bias),
    ]


def _matrices(t: Any) -> list[dict[str, Any]]:
    a, b = [t(9, 8), t(9, 24), t(9, 5)], [t(16, 7), t(21, 7)]
    batched = [t(2, 9, 30), t(2, 9, 7)]
    lefts = [
        {"a": a, "a_dim": 1},
        {"a": t(9, 37)},
        {"a": batched, "a_dim": 2},
        {"a": [t(30), t(7)], "a_dim": 0},
    ]
    rights = [{"b": b, "b_dim": 0}, {"b": t(37, 7)}, {"b": t(2, 37, 7)}, {"b": t(37)}]
    return [{**left, **right, "bias": t(7), "beta": 0.5, "alpha": 2} for left in lefts for right in rights]


@rule(*_either_or_both(lambda a, b, _: a @ b), numerics="reorder", exclusive=True, examples=_matrices)
def cat_matmul(a: Operand, b: Operand, a_dim: Dim | None = None, b_dim: Dim | None = None) -> Tensor:
    first, *rest = _split([a, b], [a_dim, b_dim], [_rank(a) - 1, max(_rank(b) - 2, 0)])
    return _accumulate(first[0] @ first[1], rest)


@rule(
    lambda a, a_dim, b, b_dim, bias, beta, alpha: bias.addmm(
        cat(a, a_dim), cat(b, b_dim), beta=beta, alpha=alpha
    ),
    lambda a, a_dim, b, bias, beta, alpha: bias.addmm(cat(a, a_dim), b, beta=beta, alpha=alpha),
    lambda a, b, b_dim, bias, beta, alpha: bias.addmm(a, cat(b, b_dim), beta=beta, alpha=alpha),
    numerics="reorder",
    exclusive=True,
    examples=_matrices,
)
def cat_addmm(
    a: Operand,
    b: Operand,
    bias: Float,
    beta: Const,
    alpha: Const,
    a_dim: Dim | None = None,
    b_dim: Dim | None = None,
) -> Tensor:
    for left, right in _split([a, b], [a_dim, b_dim], [1, 0]):
        bias, beta = torch.addmm(bias, left, right, beta=beta, alpha=alpha), 1
    return bias


def _layers(t: Any) -> list[dict[str, Any]]:
    inputs = [{"a": [t(2, 9, 30), t(2, 9, 7)], "a_dim": 2}, {"a": t(9, 37)}]
    weights = [{"b": [t(6, 16), t(6, 21)], "b_dim": 1}, {"b": t(6, 37)}]
    return [{**x, **weight, "bias": bias} for x in inputs for weight in weights for bias in (t(6), None)]


@rule(*_either_or_both(F.linear), numerics="reorder", exclusive=True, examples=_layers)
def cat_linear(
    a: Operand, b: Operand, bias: Float | None, a_dim: Dim | None = None, b_dim: Dim | None = None
) -> Tensor:
    require(_rank(b) == 2)
    first, *rest = _split([a, b], [a_dim, b_dim], [_rank(a) - 1, 1])
    return _accumulate(F.linear(first[0], first[1], bias), [[x, weight.t()] for x, weight in rest])


def _equations(t: Any) -> list[dict[str, Any]]:
    a, b = {"a": [t(9, 30), t(9, 7)], "a_dim": 1}, {"b": [t(16, 7), t(21, 7)], "b_dim": 0}
    return [
        {"equation": "ij,jk->ik", **a, **b},
        {"equation": "...j, jk", **a, "b": t(37, 7)},
        {"equation": "ij,k->ik", **a, "b": t(5)},
        {"equation": "ij,jk->ki", **a, "b": t(1, 7)},
        {"equation": "ij,jk->ik", "a": t(9, 37), **b},
        {"equation": "ij,jk,k->i", **a, "b": t(37, 7), "c": t(7)},
        {"equation": "ij,jk,k->i", "a": t(9, 37), **b, "c": t(7)},
        {"equation": "i,ij,j->", "a": t(9), "b": t(9, 37), "c": [t(30), t(7)], "c_dim": 0},
    ]


@rule(
    lambda equation, a, a_dim, b, b_dim: torch.einsum(equation, cat(a, a_dim), cat(b, b_dim)),
    lambda equation, a, a_dim, b: torch.einsum(equation, cat(a, a_dim), b),
    lambda equation, a, b, b_dim: torch.einsum(equation, a, cat(b, b_dim)),
    lambda equation, a, a_dim, b, c: torch.einsum(equation, cat(a, a_dim), b, c),
    lambda equation, a, b, b_dim, c: torch.einsum(equation, a, cat(b, b_dim), c),
    lambda equation, a, b, c, c_dim: torch.einsum(equation, a, b, cat(c, c_dim)),
    numerics="reorder",
    exclusive=True,
    examples=_equations,
)
def cat_einsum(
    equation: str,
    a: Operand,
    b: Operand,
    c: Operand | None = None,
    a_dim: Dim | None = None,
    b_dim: Dim | None = None,
    c_dim: Dim | None = None,
) -> Tensor:
    operands, dims = [x for x in (a, b, c) if x is not None], [a_dim, b_dim, c_dim]
    terms, arrow, output = equation.replace(" ", "").partition("->")
    # One label for each dim, with "." for those of an ellipsis.
    labels = [
        term.replace("...", "." * (_rank(x) - len(term) + 3)) for term, x in zip(terms.split(","), operands)
    ]
    label = next(term[dim] for term, dim in zip(labels, dims) if dim is not None)
    summed = label != "." and (label not in output if arrow else terms.count(label) > 1)
    require(summed, "the concatenated axis is not summed over")
    require(all(term.count(label) < 2 for term in labels), "the axis repeats within an operand")
    axes = [term.index(label) if label in term else None for term in labels]
    total, *rest = (torch.einsum(equation, *pieces) for pieces in _split(operands, dims, axes, adds=True))
    return sum(rest, total)


def _rank(x: Operand) -> int:
    return tensors_in(x)[0].dim()


def _accumulate(total: Tensor, rest: list[list[Tensor]]) -> Tensor:
    """`total` plus each product, added by the matmul itself where BLAS can."""
    for a, b in rest:
        if a.dim() == b.dim() == 2:
            total = torch.addmm(total, a, b)
        elif a.dim() > 2 and b.dim() == 2:
            total = torch.addmm(total.flatten(0, -2), a.flatten(0, -2), b).view(total.shape)
        elif a.dim() == b.dim() == 3 and statically_known_true(a.shape[0] == b.shape[0]):
            total = torch.baddbmm(total, a, b)
        else:
            total = total + a @ b
    return total


def _split(
    operands: Sequence[Operand], dims: Sequence[int | None], axes: Sequence[int | None], adds: bool = False
) -> list[list[Tensor]]:
    """The operands of each partial product. `axes` has each one's summed axis, or None if it has none."""
    cats = [(x, axis) for x, axis in zip(operands, axes) if isinstance(x, list)]
    require(all(dim in (None, axis) for dim, axis in zip(dims, axes)), "the cat's axis is not summed over")
    for parts, _ in cats:
        require(
            all((x.dtype, x.dim()) == (parts[0].dtype, parts[0].dim()) for x in parts),
            "the parts differ in type",
        )
    widths = [[part.shape[axis] for part in parts] for parts, axis in cats if axis is not None]
    common = _common_widths(widths)
    worthwhile(
        lambda site: _pays(site, operands, axes, common, adds), "the partial sums move more than the cat"
    )
    _require_accuracy(len(common), tensors_in(list(operands))[0].dtype)

    def pieces(x: Operand, axis: int | None) -> Sequence[Tensor]:
        if isinstance(x, Tensor):
            broadcasts = axis is None or statically_known_true(x.shape[axis] == 1)
            return [x] * len(common) if broadcasts or axis is None else x.split(common, axis)
        if len(x) == len(common):
            return x
        ends = list(itertools.accumulate(common))
        offsets = itertools.accumulate((part.shape[axis or 0] for part in x), initial=0)
        inside = [
            [end - low for end in ends if low < end < high] for low, high in itertools.pairwise(offsets)
        ]
        return [piece for part, cuts in zip(x, inside) for piece in part.tensor_split(cuts, axis or 0)]

    return [list(row) for row in zip(*map(pieces, operands, axes), strict=True)]


def _common_widths(widths: list[list[int]]) -> list[int]:
    """The widths of the pieces, when every cat's boundaries are cut."""
    require(all(statically_known_true(width > 0) for each in widths for width in each), "a part may be empty")
    first, last = widths[0], widths[-1]
    if len(first) == len(last) and all(statically_known_true(a == b) for a, b in zip(first, last)):
        return first
    require(all(isinstance(width, int) for width in first + last), "the cats' boundaries have no known order")
    require(sum(first) == sum(last))
    ends = sorted({0, *itertools.accumulate(first), *itertools.accumulate(last)})
    return [high - low for low, high in itertools.pairwise(ends)]


def _require_accuracy(parts: int, dtype: torch.dtype) -> None:
    site = current_site()
    if site and site.match:
        dtype = value_of(site.match.root).dtype  # under autocast, it is not the operands'
    if dtype in HALVES and parts > 1:
        flag = f"allow_{'fp16' if dtype is torch.float16 else 'bf16'}_reduced_precision_reduction"
        require(getattr(torch.backends.cuda.matmul, flag), f"{flag} is off")
        fast = site is None or site.fast  # with no site, a firing is being checked after the event
        require(
            parts <= MAX_HALF_PARTS or fast, f"more than {MAX_HALF_PARTS} half-precision sums lose accuracy"
        )


def _pays(
    site: Site, operands: Sequence[Operand], axes: Sequence[int | None], widths: list[int], adds: bool
) -> bool:
    assert site.match is not None
    result, more, call = value_of(site.match.root), len(widths) - 1, call_bytes(site)
    hints = [size_hint(width) or 0 for width in widths]
    misaligned = any(width % HALF_ALIGNMENT for width in hints) and sum(hints) % HALF_ALIGNMENT == 0
    if site.target and result.dtype in HALVES and misaligned:
        return False
    # Each further product reads and writes the total. Where BLAS can't add, it is written out first.
    ranks = [_rank(x) for x in operands]
    flattens = not adds and ranks[0] >= 2 and ranks[1] == 2
    adds |= not flattens and ranks != [3, 3]
    gain = -more * ((2 + adds) * nbytes(result) + (1 + adds) * call)
    for x, axis in zip(operands, axes):
        if isinstance(x, list):
            # A generated kernel writes straight into its slice of the cat, which then costs nothing.
            copies = [part for part in x if not fuses(site, site.node(part))]
            # BLAS needs a copy of its own of a batch that can't be seen as one matrix.
            spared = [part for part in copies if not flattens or _is_matrix(part)]
            gain += 2 * sum(map(nbytes, spared)) + (call if copies else 0)
        elif axis is None:
            gain -= more * nbytes(x)
        elif site.target is None:
            gain -= call  # on a CPU, taking the slices costs as much as any other call
        if result.requires_grad and any(each.requires_grad for each in tensors_in(x)):
            # Each piece's gradient reads the result's. Those of a sliced operand are then joined.
            gain -= more * (nbytes(result) + call) + (0 if isinstance(x, list) else 2 * nbytes(x) + call)
    return gain > 0


def _is_matrix(x: Tensor) -> bool:
    steps = [(size_hint(size), size_hint(stride)) for size, stride in zip(x.shape[:-1], x.stride()[:-1])]
    rows = [(size or 0, stride or 0) for size, stride in steps if size != 1]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(rows))


RULES = [cat_matmul, cat_addmm, cat_linear, cat_einsum]
