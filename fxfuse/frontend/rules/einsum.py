"""`torch.einsum`, planned as `fxfuse.modes` plans a contraction."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fxfuse._compat.cuda_autocast import autocast_device
from fxfuse._compat.modes import hint
from fxfuse.frontend.contraction import strategies
from fxfuse.frontend.contraction.arrangement import waste
from fxfuse.frontend.contraction.chain import Chain, opened
from fxfuse.frontend.contraction.operation import Mode, NamedOperand, widened
from fxfuse.frontend.nodes import value_of
from fxfuse.frontend.rewrite.definitions import rule
from fxfuse.frontend.rewrite.guards import Float, require
from fxfuse.frontend.rewrite.site import current_site, worthwhile
from fxfuse.ir.backend import WORTH_A_KERNEL
from fxfuse.ir.hardware import DEFAULT_HARDWARE, Hardware


def _equations(t: Any) -> list[dict[str, Any]]:
    pairs = [
        ("i,j->ji", t(5), t(6)),
        ("...j, ...j", t(3, 1, 20), t(4, 20)),
        ("iik,kj", t(5, 5, 3), t(3, 6)),
        ("ij,k->ik", t(5, 12), t(3)),
        ("ilk,lkj->ij", t(5, 4, 3), t(4, 3, 6)),
        ("bki,kj->bji", t(8, 12, 32), t(12, 33)),
    ]
    triple = [t(5, 12), t(12), t(5)]
    return [
        *({"equation": equation, "a": a, "b": b} for equation, a, b in pairs),
        {"equation": "ij,j,i->i", "operands": triple, **dict(zip("abc", triple))},
        {"equation": "ij,j,i,j->", **dict(zip("abcd", [*triple, t(12)]))},
    ]


@rule(
    lambda equation, a, b: torch.einsum(equation, a, b),
    lambda equation, a, b, c: torch.einsum(equation, a, b, c),
    lambda equation, a, b, c, d: torch.einsum(equation, a, b, c, d),
    lambda equation, operands: torch.einsum(equation, operands),
    numerics="reorder",
    priority=-1,  # after the rules that match an einsum with its neighbours
    examples=_equations,
)
def plan_einsum(
    equation: str,
    a: Float | None = None,
    b: Float | None = None,
    c: Float | None = None,
    d: Float | None = None,
    operands: list[Float] | None = None,
) -> Tensor:
    """One fused kernel if it is bound by memory, or else a matmul, if that copies less than eager's does."""
    tensors = operands or [x for x in (a, b, c, d) if x is not None]
    require(len(tensors) > 1, "an einsum of one operand is views and a sum already")
    site = current_site()
    root = site.match.root if site and site.match else None
    like = value_of(root) if root else torch.einsum(equation, tensors)
    is_ordinary = all(x.device == like.device and x.numel() != 0 for x in tensors)
    require(is_ordinary, "an empty operand or a host scalar")
    terms, labels = _parse(equation, tensors)
    extents = {m: n for term, x in zip(terms, tensors) for m, n in zip(term, x.shape) if n != 1}
    # Eager's result is a permutation of a packed tensor. This one is packed in the same order.
    dims = sorted(range(like.ndim), key=lambda dim: (-hint(like.stride(dim)), labels[dim] not in extents))
    out = [labels[dim] for dim in dims if labels[dim] in extents]
    chains = [opened(NamedOperand("", x.shape, x.stride(), x.dtype, term)) for term, x in zip(terms, tensors)]
    if torch.is_autocast_enabled(autocast_device(like)):
        for chain in chains:
            chain.cast(like.dtype)
    hardware = site.backend.hardware if site else DEFAULT_HARDWARE
    bound = strategies.is_memory_bound(chains, out, extents, hardware)
    if bound:
        worthwhile(lambda site: site.backend.fuses_on(like.device), "there are no kernels")
        for chain in chains:
            chain.cast(widened(like.dtype))
        path = _eager_path(equation, tensors)
        tensors, chains = _down_to_a_pair(path, tensors, chains, out, extents, hardware)
        product, after = strategies.fused(chains, out, extents, hardware)
    else:
        require(len(chains) == 2, "eager chooses the order of several matmuls")
        require(not any(strategies.one_sided(each, chains, out) for each in chains), "a one-sided sum")
        (left, right), broadcasts = chains, strategies.may_broadcast(tensors, like.dtype)
        worthwhile(lambda _: _copies_less(left, right, out, extents, broadcasts), "eager copies no more")
        product, after = strategies.matmul(left, right, None, out, extents, broadcasts)
    after.pack([labels[dim] for dim in dims], [like.shape[dim] for dim in dims], like.dtype, borrowed=False)
    after.align(labels)
    result = after.run(product(tensors))
    same_strides = statically_known_true(sym_eq(result.stride(), like.stride()))
    worthwhile(lambda _: bound or same_strides, "eager's strides would take a copy")
    if site and root and bound:
        site.mark(WORTH_A_KERNEL, True)
    return result


def _eager_path(equation: str, tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    """The positions of each pair that `torch.einsum` contracts. Their product goes to the end of the list."""
    planner = torch.backends.opt_einsum
    if len(tensors) > 2 and planner.is_available() and planner.enabled:
        shapes = [tuple(map(hint, x.shape)) for x in tensors]
        opt_einsum = planner.get_opt_einsum()
        return opt_einsum.contract_path(equation, *shapes, shapes=True, optimize=planner.strategy)[0]
    return [(0, 1), *((0, last) for last in range(len(tensors) - 2, 0, -1))]  # from left to right


def _down_to_a_pair(
    path: list[tuple[int, ...]],
    tensors: Sequence[Tensor],
    chains: Sequence[Chain],
    out: list[Mode],
    extents: strategies.Extents,
    hardware: Hardware,
) -> tuple[list[Tensor], list[Chain]]:
    """Take all but the last step of the path. In another order, products would overflow at other values."""
    tensors, chains = list(tensors), list(chains)
    for step in path[:-1]:
        positions = sorted(step, reverse=True)
        operands, pair = [tensors.pop(at) for at in positions], [chains.pop(at) for at in positions]
        needed = [*out, *(mode for chain in chains for mode in chain.modes)]
        kept = [mode for mode in dict.fromkeys(needed) if any(mode in chain.modes for chain in pair)]
        product, after = strategies.fused(pair, kept, extents, hardware)
        tensors.append(after.run(product(operands)))
        chains.append(Chain(after.modes, after.dtype))
    return tensors, chains


def _parse(equation: str, tensors: Sequence[Tensor]) -> tuple[list[tuple[Mode, ...]], list[Mode]]:
    """The modes of each operand, and of the output. Those of an ellipsis count back from -1."""

    def modes(term: str, hidden: int) -> list[Mode]:
        before, ellipsis, after = term.partition("...")
        return [*before, *range(-hidden if ellipsis else 0, 0), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    given = left.split(",")
    hidden = [x.ndim - len(term.replace("...", "")) for term, x in zip(given, tensors)]
    if not arrow:
        right = "..." + "".join(sorted(m for m in left if m.isalpha() and left.count(m) == 1))
    return [tuple(modes(term, count)) for term, count in zip(given, hidden)], modes(right, max(hidden))


def _copies_less(a: Chain, b: Chain, out: list[Mode], extents: strategies.Extents, broadcasts: bool) -> bool:
    """Eager groups the kept modes in the output's order, and the summed ones in that of their labels."""

    def kept(in_a: bool, in_b: bool) -> tuple[Mode, ...]:
        return tuple(mode for mode in out if (mode in a.modes, mode in b.modes) == (in_a, in_b))

    summed = sorted((mode for mode in a.modes if mode not in out), key=lambda m: (isinstance(m, str), m))
    eager = kept(True, True), kept(True, False), kept(False, True), tuple(summed)
    strides = [strategies.hinted(each.strides or {}) for each in (a, b)]
    problem = strides[0], strides[1], tuple(out), strategies.hinted(extents)
    best = strategies.best_arrangement(a, b, out, extents, broadcasts)
    return waste(best, *problem) < waste(eager, *problem)
