"""The two ways to contract: products and a sum, which fuse into one kernel, or one call of BLAS."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from string import ascii_letters
from typing import Any

import torch
from torch import Tensor

from fxfuse._compat.modes import hint, is_static
from fxfuse.frontend.contraction.arrangement import Arrangement, Group, arrange
from fxfuse.frontend.contraction.chain import Chain
from fxfuse.frontend.contraction.operation import Mode, packed_strides
from fxfuse.ir.dtypes import HALVES
from fxfuse.ir.hardware import Hardware

Extents = Mapping[Mode, int]
Product = Callable[[Sequence[Tensor]], Tensor]


def one_sided(chain: Chain, chains: Sequence[Chain], out: Sequence[Mode]) -> list[Mode]:
    """The summed modes that no other operand has."""
    others = [mode for each in chains if each is not chain for mode in each.modes]
    return [mode for mode in chain.modes if mode not in out and mode not in others]


def is_memory_bound(
    chains: Sequence[Chain], out: Sequence[Mode], extents: Extents, hardware: Hardware
) -> bool:
    """Whether, after the one-sided sums, there are few products for each element of the largest tensor."""
    summed = summed_modes(chains, out)
    spanned = any(all(mode in chain.modes for mode in [*out, *summed]) for chain in chains)
    return spanned or _at_most(hardware.free_terms, summed, extents)


def fused(
    chains: Sequence[Chain], out: Sequence[Mode], extents: Extents, hardware: Hardware
) -> tuple[Product, Chain]:
    """Returns the function of the chains' tensors, and a chain that goes on from its result."""
    summed = summed_modes(chains, out)
    for chain, own in [(each, one_sided(each, chains, out)) for each in chains]:
        if own and _at_most(hardware.free_terms, own, extents):
            _lead_with(chain, own, [mode for mode in chain.modes if mode not in own])
            chain.then(lambda x: _add(x.unbind()))
        elif own:
            # Taking the sum anew for each result that needs it may cost less than a launch of its own.
            is_free = _at_most(hardware.free_terms, [m for m in out if m not in chain.modes], extents)
            if not summed and (is_free or _at_most(hardware.launch_terms, [*out, *own], extents)):
                chain.expand([*out, *own], extents)
            chain.reduce("add", own)
    dtype = chains[0].dtype
    in_all = all(mode in each.modes for mode in summed for each in chains)
    if summed and in_all and _at_most(hardware.free_terms, summed, extents):
        for chain in chains:
            _lead_with(chain, summed, out)

        def written_out(tensors: Sequence[Tensor]) -> Tensor:
            return _add([_multiply(term) for term in zip(*[x.unbind() for x in _run(chains, tensors)])])

        return written_out, Chain(out, dtype)
    after = Chain([*out, *summed], dtype)
    for chain in chains:
        chain.align(after.modes)
    after.reduce("add", summed)
    return lambda tensors: _multiply(_run(chains, tensors)), after


def _lead_with(chain: Chain, summed: Sequence[Mode], rest: Sequence[Mode]) -> None:
    """Put a sum's terms in the first dimension, to be written out. That makes the sum elementwise."""
    chain.align([*summed, *rest])
    chain.then(torch.flatten, 0, len(summed) - 1)
    chain.modes = list(rest)


def by_einsum(chains: Sequence[Chain], out: Sequence[Mode]) -> tuple[Product, Chain]:
    letters = dict(zip(dict.fromkeys([mode for each in chains for mode in each.modes]), ascii_letters))
    terms = ["".join([letters[mode] for mode in modes]) for modes in [*[each.modes for each in chains], out]]
    equation = ",".join(terms[:-1]) + "->" + terms[-1]
    return lambda tensors: torch.einsum(equation, *_run(chains, tensors)), Chain(out, chains[0].dtype)


def hinted(sizes: Mapping[Mode, int]) -> dict[Mode, int]:
    return {mode: hint(size) for mode, size in sizes.items()}


def may_broadcast(tensors: Sequence[Tensor], dtype: torch.dtype) -> bool:
    """Whether a matmul in `dtype` may repeat one of these operands for each matrix of the other.

    That operand's gradient would be a sum of products that were each rounded to `dtype`.
    """
    return not (dtype in HALVES and torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def best_arrangement(
    a: Chain, b: Chain, out: Sequence[Mode], extents: Extents, broadcasts: bool
) -> Arrangement:
    """Any arrangement gives the right result, so dynamic sizes need no guard."""
    strides = [
        hinted(each.strides or dict(zip(each.modes, packed_strides([hint(extents[m]) for m in each.modes]))))
        for each in (a, b)
    ]
    return arrange(strides[0], strides[1], tuple(out), hinted(extents), broadcasts)


def matmul(
    a: Chain, b: Chain, c: Chain | None, out: Sequence[Mode], extents: Extents, broadcasts: bool
) -> tuple[Callable[..., Tensor], Chain]:
    """`alpha * a @ b + beta * c`, as a function of the tensors and the factors. None is a factor of 1.

    The one-sided sums must have been taken.
    """
    batch, rows, columns, summed = best_arrangement(a, b, out, extents, broadcasts)
    swapped = bool(rows and columns) and out[-1] in rows
    if swapped:  # the transposed product has the output's fastest mode last
        a, b, rows, columns = b, a, columns, rows
    lead = [batch] if batch else []
    _group(a, [*lead, rows, summed], extents)
    _group(b, [*lead, summed, columns], extents)
    if c is not None:
        _group(c, [*lead, rows, columns], extents)
    after = Chain(batch + rows + columns, a.dtype)
    if any(len(group) != 1 for group in (*lead, rows, columns)):
        shape = [extents[mode] for mode in after.modes]
        after.then(lambda x: x.view(shape))
    multiply: Any = torch.bmm if batch else torch.mm
    accumulate: Any = torch.baddbmm if batch else torch.addmm

    def product(tensors: Sequence[Tensor], alpha: Any = None, beta: Any = None) -> Tensor:
        x, y = a.run(tensors[1 if swapped else 0]), b.run(tensors[0 if swapped else 1])
        if c is not None:
            alpha, beta = 1 if alpha is None else alpha, 1 if beta is None else beta
            return accumulate(c.run(tensors[2]), x, y, alpha=alpha, beta=beta)
        return multiply(x, y) if alpha is None else accumulate(x.new_empty(()), x, y, alpha=alpha, beta=0)

    return product, after


def _group(chain: Chain, groups: Sequence[Group], extents: Extents) -> None:
    chain.expand([mode for group in groups for mode in group], extents)
    if any(len(group) != 1 for group in groups):
        chain.then(torch.reshape, [math.prod([extents[mode] for mode in group]) for group in groups])


def summed_modes(chains: Sequence[Chain], out: Sequence[Mode]) -> list[Mode]:
    """The summed modes that operands share."""
    modes = [mode for chain in chains for mode in chain.modes]
    return [mode for mode in dict.fromkeys(modes) if mode not in out and modes.count(mode) > 1]


def _at_most(most: int, modes: Sequence[Mode], extents: Extents) -> bool:
    """Whether the modes span no more terms than this. A dynamic size may be large in the next call."""
    sizes = [extents[mode] for mode in modes]
    return all(is_static(size) for size in sizes) and 0 < math.prod([hint(size) for size in sizes]) <= most


def _run(chains: Sequence[Chain], tensors: Sequence[Tensor]) -> list[Tensor]:
    return [chain.run(x) for chain, x in zip(chains, tensors)]


def _multiply(tensors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.mul, tensors)


def _add(tensors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.add, tensors)
