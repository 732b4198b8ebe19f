"""Splits a reduction that has too few rows to fill the GPU.

The first kernel reduces a chunk in each program, and the second combines the chunks in a fixed order,
so the result is the same on every run. A third makes the second pass over the data, if there is one.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fxfuse.ir.buffers import SECTOR
from fxfuse.ir.dtypes import DTYPES
from fxfuse.ir.expr import TRUE, Expr, apply, in_order, reduce, walk
from fxfuse.ir.index import affine, axis, extent, inside, number, substitute, within
from fxfuse.ir.reductions import centred, corrected_mean, floored, row_length, squared_distances
from fxfuse.ir.sizes import Size, ceil_div, example, is_early, power_of_two_above, product, symbol
from fxfuse.ir.steps import Graph, Kernel, Step, Store, volume
from fxfuse.schedule import cost
from fxfuse.schedule.forms import row_of
from fxfuse.schedule.layouts import memory_order
from fxfuse.schedule.stash import replaced, stash, statistics
from fxfuse.schedule.tile import ROW_TILE, WIDEST_COLUMNS
from fxfuse.target import Gpu

PROGRAMS_EACH = 4  # for each multiprocessor, so that a slow program doesn't leave the others idle
LINE = 128  # bytes of each row that a program should read, in a column reduction
CACHED = 8 << 20  # bytes that the kernel before has left in the L2 cache, where a sector of a row will do
PARTIALS_SHARE = 0.015  # of a kernel's traffic may go on partial results, beyond one program a processor
WORTH_SPLITTING = 4  # launches' worth of time saved: a lone program gets more than its share of the bus
GROWTH = 8  # how much larger than while tracing a dynamic size is expected to get


def split_reductions(graph: Graph, gpu: Gpu) -> Graph:
    steps: list[Step] = []
    for step in graph.steps:
        steps += _split(step.coalesced(), gpu) if isinstance(step, Kernel) else [step]
    return graph if len(steps) == len(graph.steps) else replace(graph, steps=tuple(steps))


def _split(kernel: Kernel, gpu: Gpu) -> list[Kernel]:
    if not kernel.reduced:
        return [kernel]
    row = row_of(kernel) if len(kernel.reduced) == 2 else None
    (over,) = kernel.reduced - {row}
    early = frozenset(x for x in kernel.reductions if x.attr[1] == over and _is_first_pass(x, over))

    def waits(store: Store) -> frozenset[Expr]:
        return frozenset(x for x in store.value.reductions | store.address.reductions if x.attr[1] == over)

    second_pass = any(waits(store) - early or (waits(store) and store.axes & over) for store in kernel.stores)
    if (parts := _count_parts(kernel, over, row, 1 + second_pass, gpu)) < 2:
        return [kernel]
    first: list[Store] = []
    finish: list[Store] = []
    rest: list[Store] = []
    for store in kernel.stores:
        if not store.axes & over and waits(store) <= early:
            finish.append(store)
        else:  # memory that the second pass reads must not be overwritten in the first
            (rest if waits(store) or (second_pass and store.buffer.overwrites) else first).append(store)
    later = Kernel(tuple(rest))
    needed = statistics(replace(kernel, stores=(*finish, *first, *rest)), later.roots, early)
    finish += [store for store in needed.values() if store not in finish]
    later = later.with_roots(replaced(later.roots, {x: store.load for x, store in needed.items()}))
    finished = Kernel(tuple(finish)).writes
    if {v.home for v in finished} & {v.home for v in later.reads if v not in finished}:
        return [kernel]  # the second pass would read what has been overwritten
    first, later = _share(kernel, first, later, over)
    partial, finisher = _in_chunks(kernel, first, Kernel(tuple(finish)), over, parts)
    return [partial.coalesced(), finisher.coalesced(), *(_split(later.coalesced(), gpu) if rest else [])]


def _is_first_pass(x: Expr, over: frozenset[Expr]) -> bool:
    found = centred(x)
    operand = x.args[0] if found is None else found.value
    return not any(each.attr[1] == over for each in operand.reductions)


def _count_parts(
    kernel: Kernel, over: frozenset[Expr], row: frozenset[Expr] | None, launches: int, gpu: Gpu
) -> int:
    """How many programs should share each result, if that costs `launches` more launches."""

    def expected(axes: frozenset[Expr]) -> int:
        return volume(axes) * (1 if all(isinstance(extent(each), int) for each in axes) else GROWTH)

    length, results = expected(over), expected(kernel.axes - over)
    width = min(access[0].dtype.itemsize for access in cost.major_accesses(kernel))
    columns = any(each not in over for each in cost.fast_axes(kernel))
    moved = cost.traffic(kernel) * length * results / volume(kernel.axes)
    run = LINE if moved > CACHED else SECTOR
    rows = 1 if row else max(results * width // run, 1) if columns else results
    if moved / gpu.bandwidth * (gpu.processors / rows - 1) < WORTH_SPLITTING * launches * gpu.launch_seconds:
        return 1
    programs = 1 if row else -(-results // WIDEST_COLUMNS) if columns else results
    partials = 2 * results * sum(x.dtype.itemsize for x in kernel.reductions if x.attr[1] == over)
    enough = gpu.processors / rows * (1 if columns and not row else 2)  # the tile can still get narrower
    wanted = min(gpu.processors * PROGRAMS_EACH / programs, max(moved * PARTIALS_SHARE / partials, enough))
    return int(min(wanted, length * results / programs / (ROW_TILE * gpu.registers / 65536), length / 4))


def _share(
    kernel: Kernel, first: list[Store], later: Kernel, over: frozenset[Expr]
) -> tuple[list[Store], Kernel]:
    """Let the second pass load a value from the first, wherever that moves less than recomputing it."""
    order = memory_order(kernel, kernel.axes)
    while later.stores:
        stored = {store.value: store for store in first if store.is_whole}
        known = set(walk([x.args[0] for x in kernel.reductions] + list(stored)))
        choices = [(cost.traffic(later), 0, first, later)]
        for x in walk(later.roots):
            if x in known and x.axes == kernel.axes and x.dtype in DTYPES and len(x.loads) > 1:
                store = stored.get(x) or stash(kernel, x, order)
                lighter = later.with_roots(replaced(later.roots, {x: store.load}))
                extra = [] if x in stored else [store]
                written = sum(cost.nbytes(each.buffer, each.address) for each in extra)
                choices.append((cost.traffic(lighter) + written, len(choices), first + extra, lighter))
        _, rank, first, later = min(choices)
        if rank == 0:
            break
    return first, later


def _chunks(axes: Sequence[Expr], parts: int) -> tuple[list[Expr], dict[Expr, Expr], Expr]:
    """Divides the axes, slowest first: those that tell the parts apart, a substitution, and its guard."""
    whole: list[Expr] = []
    for each in axes:
        size = extent(each)
        if isinstance(size, int) and size <= parts and each is not axes[-1]:
            whole.append(each)
            parts //= size
            continue
        if parts < 2:
            break
        count, chunk = _divide(size, parts)
        part = axis(count)
        index = affine(0, [(part, chunk), (axis(chunk), 1)])
        return [*whole, *part.axes], {each: within(index, size)}, inside(index, size)
    return whole, {}, TRUE


def _divide(size: Size, parts: int) -> tuple[Size, Size]:
    """How many chunks, and how long: a multiple of the vector width, and even ones where possible."""
    if isinstance(size, int):
        vector = 8 if size >= parts * 64 else 1
        for count in range(min(parts, size // 2), parts * 2 // 3, -1):
            if size % (count * vector) == 0:
                return count, size // count
        chunk = max(-(-size // (parts * vector)) * vector, 2)
        return -(-size // chunk), chunk
    parts = power_of_two_above(parts + 1) // 2
    length = ceil_div(size, parts * 8) * 8
    text = f"(({size} + max({length}, 1) - 1) // max({length}, 1))"
    return symbol(text, -(-example(size) // max(example(length), 1)), 0, is_early(size)), length


def _in_chunks(
    kernel: Kernel, first: list[Store], finish: Kernel, over: frozenset[Expr], parts: int
) -> tuple[Kernel, Kernel]:
    part_axes, chunked, present = _chunks(memory_order(kernel, over), parts)
    inner = frozenset().union(*(chunked.get(each, each).axes for each in over)) - set(part_axes)
    order = [*part_axes, *memory_order(kernel, kernel.axes - over)]
    partials: dict[Expr, Store] = {}

    def stored(x: Expr) -> Expr:
        if x not in partials:
            partials[x] = stash(kernel, x, order)
        return partials[x].load

    def combined(x: Expr) -> Expr:
        found = centred(x)
        kind = found.kind if found else x.attr[0]
        (value,) = substitute([found.value if found else x.args[0]], chunked)
        partial = lambda kind: stored(reduce(kind, value, inner, present))
        if kind == "sumexp":
            tops = partial("max")
            rescaled = partial(kind) * apply("exp", floored(tops) - reduce("max", tops, part_axes))
            return reduce("sum", rescaled, part_axes)
        if kind == "mean":
            weighted = lambda term: reduce("sum", term * chunk_length(x), part_axes)
            return corrected_mean(partial(kind), weighted, number(row_length(over), x.dtype))
        if found:
            (centre,) = replaced([found.centre], {each: combined(each) for each in found.centre.reductions})
            chunk = found._replace(value=value, centre=centre)
            return reduce("sum", squared_distances(chunk, inner, present, chunk_length(x), stored), part_axes)
        return reduce(kind, partial(kind), part_axes)

    def chunk_length(like: Expr) -> Expr:
        if present is TRUE:
            return number(row_length(inner), like.dtype)
        (each,) = chunked
        (last,) = present.axes & inner
        left = affine(extent(each), [(part_axes[-1], -extent(last))]).to(like.dtype)
        others = number(product(extent(other) for other in inner - {last}), like.dtype)
        return apply("minimum", left, number(extent(last), like.dtype)) * others

    totals = {x: combined(x) for x in in_order(finish.reductions) if x.attr[1] == over}
    stores = Kernel(tuple(first)).substituted(chunked).stores + tuple(partials.values())
    fresh = {each: axis(extent(each)) for each in order}  # two kernels never share an axis
    return Kernel(stores, partial=True), finish.with_roots(replaced(finish.roots, totals)).substituted(fresh)
