"""A concatenation along the axis that a contraction sums over need never be built.

    cat([a, b], 1) @ w  ==  a @ w[:k] + b @ w[k:]

In these rules an operand is a tensor, or the list of tensors that a `cat` joins along `a_dim` or `b_dim`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, cat
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfuse.frontend.nodes import tensors_in, value_of
from fxfuse.frontend.rewrite.definitions import rule
from fxfuse.frontend.rewrite.guards import Const, Dim, Float, require
from fxfuse.frontend.rewrite.site import Site, is_fast, worthwhile
from fxfuse.frontend.rules.costs import fuses, nbytes
from fxfuse.frontend.rules.products import Summation, add_products, choose_summation, product_dtype
from fxfuse.ir.dtypes import HALVES
from fxfuse.ir.symbolic import traced_value

Joined = Float | list[Float]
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
def cat_matmul(a: Joined, b: Joined, a_dim: Dim | None = None, b_dim: Dim | None = None) -> Tensor:
    axes = [_rank(a) - 1, max(_rank(b) - 2, 0)]
    return add_products(*_split_matmul([a, b], [a_dim, b_dim], axes, biased=False))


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
    a: Joined,
    b: Joined,
    bias: Float,
    beta: Const,
    alpha: Const,
    a_dim: Dim | None = None,
    b_dim: Dim | None = None,
) -> Tensor:
    require(alpha != 0 and beta != 0, "BLAS doesn't read an operand whose factor is 0")
    return add_products(*_split_matmul([a, b], [a_dim, b_dim], [1, 0], biased=True), bias, beta, alpha)


def _layers(t: Any) -> list[dict[str, Any]]:
    inputs = [{"a": [t(2, 9, 30), t(2, 9, 7)], "a_dim": 2}, {"a": t(9, 37)}]
    weights = [{"b": [t(6, 16), t(6, 21)], "b_dim": 1}, {"b": t(6, 37)}]
    return [{**x, **weight, "bias": bias} for x in inputs for weight in weights for bias in (t(6), None)]


@rule(*_either_or_both(F.linear), numerics="reorder", exclusive=True, examples=_layers)
def cat_linear(
    a: Joined, b: Joined, bias: Float | None, a_dim: Dim | None = None, b_dim: Dim | None = None
) -> Tensor:
    require(_rank(b) == 2)
    summation, pairs = _split_matmul([a, b], [a_dim, b_dim], [_rank(a) - 1, 1], biased=bias is not None)
    return add_products(summation, [[x, weight.t()] for x, weight in pairs], bias)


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
    a: Joined,
    b: Joined,
    c: Joined | None = None,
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
    widths = _widths(operands, dims, axes)
    narrow = any(product_dtype(x) in HALVES for x in tensors_in(operands))
    require(is_fast() or not narrow, "einsum would round each partial sum to half precision")
    _require_saving(operands, axes, widths, Summation.APART)
    total, *rest = (torch.einsum(equation, *pieces) for pieces in _pieces(operands, axes, widths))
    return sum(rest, total)


def _rank(x: Joined) -> int:
    return tensors_in(x)[0].dim()


def _split_matmul(
    operands: Sequence[Joined], dims: Sequence[int | None], axes: Sequence[int], biased: bool
) -> tuple[Summation, list[list[Tensor]]]:
    """How to add the partial products, and the operands of each."""
    widths = _widths(operands, dims, axes)
    summation = choose_summation(tensors_in(list(operands))[0], len(widths), biased)
    _require_saving(operands, axes, widths, summation, biased)
    return summation, _pieces(operands, axes, widths)


def _widths(operands: Sequence[Joined], dims: Sequence[int | None], axes: Sequence[int | None]) -> list[int]:
    """The length of each partial sum. `axes` has each operand's summed axis, or None if it has none."""
    cats = [(x, axis) for x, axis in zip(operands, axes) if isinstance(x, list)]
    require(all(dim in (None, axis) for dim, axis in zip(dims, axes)), "the cat's axis is not summed over")
    for parts, _ in cats:
        require(
            all((x.dtype, x.dim()) == (parts[0].dtype, parts[0].dim()) for x in parts),
            "the parts differ in type",
        )
    return _common_widths([[part.shape[axis] for part in parts] for parts, axis in cats if axis is not None])


def _pieces(operands: Sequence[Joined], axes: Sequence[int | None], common: list[int]) -> list[list[Tensor]]:
    """The operands of each partial product."""

    def pieces(x: Joined, axis: int | None) -> Sequence[Tensor]:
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


def _require_saving(
    operands: Sequence[Joined],
    axes: Sequence[int | None],
    widths: list[int],
    summation: Summation,
    biased: bool = False,
) -> None:
    def pays(site: Site) -> bool:
        ranks = [_rank(x) for x in operands]
        return _saving(site, operands, axes, widths) > _cost(site, summation, ranks, len(widths), biased)

    worthwhile(pays, "the partial sums move more than the cat")


def _cost(site: Site, summation: Summation, ranks: list[int], count: int, biased: bool) -> float:
    """The bytes that adding `count` partial products moves, beyond what one product does."""
    assert site.match is not None
    result, call = nbytes(value_of(site.match.root)), site.backend.hardware.launch_bytes
    if summation is Summation.IN_FLOAT32:
        return count * (4 * result + call)  # each is written and read at twice the result's size
    if summation is Summation.IN_BLAS and (_folds(ranks) or ranks == [3, 3]):
        return (count - 1) * (2 * result + call)  # each further product reads and writes the total
    # Each further product is written out first, and the bias takes a pass of its own.
    return (count - 1) * (3 * result + 2 * call) + biased * (2 * result + call)


def _saving(site: Site, operands: Sequence[Joined], axes: Sequence[int | None], widths: list[int]) -> float:
    """The bytes that the cats would move, less those that the operands and their gradients add in pieces."""
    assert site.match is not None
    result, more, call = value_of(site.match.root), len(widths) - 1, site.backend.hardware.launch_bytes
    hints = [traced_value(width) or 0 for width in widths]
    misaligned = any(width % HALF_ALIGNMENT for width in hints) and sum(hints) % HALF_ALIGNMENT == 0
    if site.backend.generates_kernels and result.dtype in HALVES and misaligned:
        return 0
    flattens = site.facts.op(site.match.root) != "einsum" and _folds([_rank(x) for x in operands])
    gain = 0.0
    for x, axis in zip(operands, axes):
        if isinstance(x, list):
            # A generated kernel writes straight into its slice of the cat, which then costs nothing.
            cast = site.backend.generates_kernels and x[0].dtype != result.dtype  # by autocast, in a kernel
            copies = [part for part in x if not (cast or fuses(site, site.node(part)))]
            # BLAS needs a copy of its own of a batch that can't be seen as one matrix.
            spared = [part for part in copies if not flattens or _is_matrix(part)]
            others = tensors_in([each for each in operands if each is not x])
            if result.requires_grad and any(each.requires_grad for each in others):
                # Eager's backward reads the cat. In its place, the caller's memory is saved as a copy.
                spared = [part for part in spared if not _is_callers(site, part)]
            gain += 2 * sum(map(nbytes, spared)) + (call if copies else 0)
        elif axis is None:
            gain -= more * nbytes(x)
        elif not site.backend.generates_kernels:
            gain -= call  # on a CPU, taking the slices costs as much as any other call
        if result.requires_grad and any(each.requires_grad for each in tensors_in(x)):
            # Each piece's gradient reads the result's. Those of a sliced operand are then joined.
            gain -= more * (nbytes(result) + call) + (0 if isinstance(x, list) else 2 * nbytes(x) + call)
    return gain


def _is_callers(site: Site, x: Tensor) -> bool:
    storage = site.facts.storage(x)
    return storage.external or storage.escapes or storage.lent


def _folds(ranks: list[int]) -> bool:
    """Whether a matmul of these ranks is one product of matrices, with any batch taken as more rows."""
    return ranks[0] >= 2 and ranks[1] == 2


def _is_matrix(x: Tensor) -> bool:
    steps = [
        (traced_value(size), traced_value(stride)) for size, stride in zip(x.shape[:-1], x.stride()[:-1])
    ]
    rows = [(size or 0, stride or 0) for size, stride in steps if size != 1]
    return all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(rows))
