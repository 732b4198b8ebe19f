"""Accumulating scatters: each message is combined with the element of the result that it is sent to.

A back end that takes the messages in order needs only a store that combines. So does one that takes them all
at once, if no two can meet. Otherwise they are grouped by destination: see segments.py.
"""

from dataclasses import replace

import torch

from fxfuse.ir.buffers import View
from fxfuse.ir.dtypes import DTYPES, opmath
from fxfuse.ir.expr import Expr, const, where
from fxfuse.ir.index import ZERO
from fxfuse.ir.reductions import combine, identity, widened
from fxfuse.ir.sizes import hint
from fxfuse.lower.segments import Groups, Messages
from fxfuse.lower.table import Builder, axes, need

# Judged: rewriting a result costs too much beside the messages, if it has this many elements for each.
SPARSE = 2


def accumulate_into(
    b: Builder, base: View | None, messages: Messages, include_self: bool = True, stepwise: bool = False
) -> None:
    """The result is `base`, or zeros, with the messages combined into it. Their kind may also be "mean".

    `stepwise` says that the CPU's eager rounds a 16-bit total after each message, and so we may.
    """
    need(b.out.dtype in DTYPES, "an accumulating scatter of float8")
    is_rounded = opmath(b.out.dtype) != b.out.dtype and messages.kind in ("sum", "prod")
    too_narrow = is_rounded and b.backend.scatters_in_order and messages.can_meet and not stepwise
    if too_narrow:
        need(not _is_sparse(b, messages), "few 16-bit messages, which need a wider copy of the whole result")
    if base is None or (include_self and messages.kind != "mean" and not too_narrow):
        return _combine_into(b, base, messages, in_place=base is not None)

    need(messages.kind != "mean" or b.out.dtype.is_floating_point, "a mean of integers")
    kind = "sum" if messages.kind == "mean" else messages.kind
    totals = b.temporary("totals", b.out.sizes, widened(messages.value).dtype, b.out.strides)
    start = base if include_self else _filled(b, totals, identity(kind, totals.dtype))
    _combine_into(replace(b, results=[totals]), start, replace(messages, kind=kind))
    if include_self and kind == messages.kind:
        return b.copy(b.out, totals)

    index, counts = axes(b.out.sizes), _counts(b, messages)
    result = totals[index]
    if messages.kind == "mean":
        result = result / (counts[index] + int(include_self)).to(result.dtype)
    b.emit((b.out, index, where(counts[index] > 0, result.to(b.out.dtype), base[index])))


def _is_sparse(b: Builder, messages: Messages) -> bool:
    return hint(b.out.numel) > SPARSE * hint(messages.count)


def _filled(b: Builder, like: View, value: Expr) -> View:
    filled = b.temporary("start", like.sizes, like.dtype, like.strides)
    b.fill(filled, lambda _: value)
    return filled


def _counts(b: Builder, messages: Messages) -> View:
    """How many go to each element. It is broadcast along the lanes."""
    lanes = messages.lanes(b.out)
    sizes = [1 if dim in lanes else size for dim, size in enumerate(b.out.sizes)]
    shared = {messages.destination[dim] for dim in lanes}
    one_lane = lambda index: [ZERO if each in shared else each for each in index]
    ones = Messages("sum", one_lane(messages.over), one_lane(messages.destination), const(1, torch.int64))
    counts = b.temporary("counts", sizes, torch.int64)
    _combine_into(replace(b, results=[counts]), None, ones)
    return counts


def _combine_into(b: Builder, base: View | None, messages: Messages, in_place: bool = False) -> None:
    if b.backend.scatters_in_order or not messages.can_meet:
        _update(b, base, messages)
        return
    # Where most elements get nothing, only the others are visited, and the result can be updated in place.
    groups = Groups.of(b, messages, are_sparse=in_place and _is_sparse(b, messages))
    index, total, is_sent = groups.totals(b, messages)
    if groups.are_sparse:
        _update(b, base, Messages(messages.kind, [], index, total))
    else:
        old = const(0, b.out.dtype) if base is None else base[index].to(b.out.dtype)
        b.emit((b.out, index, where(is_sent, combine(messages.kind, old, total), old)))


def _update(b: Builder, base: View | None, messages: Messages) -> None:
    address = messages.address(b.out)
    varying = address.axes | messages.value.axes
    need(varying.issuperset(set(messages.over) - {ZERO}), "the same message is sent to one place repeatedly")
    b.start_from(base or _filled(b, b.out, const(0, b.out.dtype)))
    b.combine(address, messages.value, messages.kind)
