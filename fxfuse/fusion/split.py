"""Splits a reduction that has too few rows to fill the device.

The first kernel reduces each chunk on its own, and the second combines the chunks in a fixed order,
so the result is the same on every run. A third makes the second pass over the data, if there is one.
A total of what another reduction gives for each row, such as a softmax, takes those rows for its chunks.
"""

from collections.abc import Sequence
from dataclasses import replace

from fxfuse.fusion.forms import needs_second_pass, reduced_axes
from fxfuse.fusion.materialize import materialize, replaced, statistics
from fxfuse.fusion.merge import merged, on_the_same_axes
from fxfuse.ir.backend import Backend
from fxfuse.ir.buffers import Value
from fxfuse.ir.dtypes import DTYPES
from fxfuse.ir.expr import TRUE, Expr, apply, in_order, reduce, walk
from fxfuse.ir.index import affine, axis, extent, guards, inside, number, strides_of, substitute, within
from fxfuse.ir.layouts import memory_order
from fxfuse.ir.reductions import COMBINE, centred, corrected_mean, floored, row_length, squared_distances
from fxfuse.ir.sizes import Size, ceil_div, hint, is_early, power_of_two_below, product, symbol
from fxfuse.ir.specialization import MULTIPLE
from fxfuse.ir.steps import Graph, Kernel, Step, Store
from fxfuse.ir.traffic import nbytes, traffic

ALIGNED_CHUNK = 8 * MULTIPLE  # chunks of this length or more keep whole vectors: a judgement
FEWEST_EVEN = 2 / 3  # of the parts wanted will do, if so many divide the row evenly: a judgement


def split_reductions(graph: Graph, backend: Backend) -> Graph:
    steps: list[Step] = []
    unsplit: dict[Value, Kernel] = {}  # the reduction that stores each value, since the last eager call
    for step in graph.steps:
        if not isinstance(step, Kernel):
            steps.append(step)
            unsplit.clear()
            continue
        producers = [unsplit[value] for value in step.reads if value in unsplit]
        steps += (parts := _split(step.coalesced(), backend, producers))
        if len(parts) == 1 and step.reduced:
            unsplit |= dict.fromkeys(step.writes, parts[0])
    return graph if len(steps) == len(graph.steps) else replace(graph, steps=tuple(steps))


def _along_rows(total: Kernel, producer: Kernel, backend: Backend) -> tuple[Kernel, Kernel] | None:
    """In two, with the producer's rows for chunks. The first half can then join the producer's kernel."""
    if len(total.reduced) != 1 or len(producer.reduced) != 1:
        return None
    producer, total = on_the_same_axes(producer, total, regroup=False) or (producer, total)
    (row,), (over,) = producer.reduced, total.reduced
    is_plain = all(x.attr[0] in COMBINE and x.args[1] is TRUE for x in total.reductions)
    if not (row < over and producer.axes == total.axes and is_plain) or needs_second_pass(total, over):
        return None
    order = memory_order(total, total.axes - row)
    partials = {
        x: materialize(total, reduce(x.attr[0], x.args[0], row), order) for x in in_order(total.reductions)
    }
    first = Kernel((*(store for store in total.stores if store.axes & over), *partials.values()))
    finish = total.keeping(lambda store: not store.axes & over)
    totals = {x: reduce(x.attr[0], store.load, over - row) for x, store in partials.items()}
    finish = finish.with_roots(replaced(finish.roots, totals))
    if any(value.overwrites for value in first.writes):  # the second half might still read that memory
        return None
    if isinstance(merged(producer, first, lambda _: True, backend.hardware, regroup=False), str):
        return None
    return first, finish.substituted({each: axis(extent(each)) for each in order}).coalesced()


def _split(kernel: Kernel, backend: Backend, producers: Sequence[Kernel] = ()) -> list[Kernel]:
    """`producers` are reductions whose results it reads."""
    if not kernel.reduced or kernel.has_segments or kernel.scans:
        return [kernel]
    over, _ = reduced_axes(kernel)
    early = frozenset(x for x in kernel.reductions if x.attr[1] == over and _is_first_pass(x, over))

    def waits(store: Store) -> frozenset[Expr]:
        return frozenset(x for x in store.value.reductions | store.address.reductions if x.attr[1] == over)

    second_pass = any(waits(store) - early or (waits(store) and store.axes & over) for store in kernel.stores)
    if (parts := backend.count_parts(kernel, launches=1 + second_pass)) < 2:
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
    if {v.storage for v in finished} & {v.storage for v in later.reads if v not in finished}:
        return [kernel]  # the second pass would read what has been overwritten
    first, later = _share(kernel, first, later, over)
    after = _split(later.coalesced(), backend) if rest else []
    total = Kernel((*first, *finish))
    if found := next(filter(None, (_along_rows(total, each, backend) for each in producers)), None):
        return [found[0], *_split(found[1], backend), *after]
    partial, finisher = _in_chunks(kernel, first, Kernel(tuple(finish)), over, parts)
    return [partial.coalesced(), finisher.coalesced(), *after]


def _is_first_pass(x: Expr, over: frozenset[Expr]) -> bool:
    found = centred(x)
    operand = x.args[0] if found is None else found.value
    return not any(each.attr[1] == over for each in operand.reductions)


def _share(
    kernel: Kernel, first: list[Store], later: Kernel, over: frozenset[Expr]
) -> tuple[list[Store], Kernel]:
    """Let the second pass load a value from the first, wherever that moves less than recomputing it."""
    order = memory_order(kernel, kernel.axes)
    while later.stores:
        stored = {store.value: store for store in first if store.is_whole}
        known = set(walk([x.args[0] for x in kernel.reductions] + list(stored)))
        choices = [(traffic(later), 0, first, later)]
        for x in walk(later.roots):
            if x in known and x.axes == kernel.axes and x.dtype in DTYPES and len(x.loads) > 1:
                store = stored.get(x) or materialize(kernel, x, order)
                lighter = later.with_roots(replaced(later.roots, {x: store.load}))
                extra = [] if x in stored else [store]
                written = sum(nbytes(each.buffer, each.address) for each in extra)
                choices.append((traffic(lighter) + written, len(choices), first + extra, lighter))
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
        vector = MULTIPLE if size >= parts * ALIGNED_CHUNK else 1
        for count in range(min(parts, size // 2), int(parts * FEWEST_EVEN), -1):
            if size % (count * vector) == 0:
                return count, size // count
        chunk = max(-(-size // (parts * vector)) * vector, 2)
        return -(-size // chunk), chunk
    parts = power_of_two_below(parts)
    length = ceil_div(size, parts * MULTIPLE) * MULTIPLE
    text = f"(({size} + max({length}, 1) - 1) // max({length}, 1))"
    return symbol(text, -(-hint(size) // max(hint(length), 1)), 0, is_early(size)), length


def _only_where(present: Expr, store: Store) -> Store:
    """A scatter's address is a value, so it doesn't take on the guard of a ragged chunk by itself."""
    if present.axes.isdisjoint(store.axes) or present in guards(store.address):
        return store
    guarded = lambda term: within(term.args[0], extent(term), term.args[1] & present)
    strides = strides_of(store.address)
    terms = [(guarded(term) if term.op == "within" else term, stride) for term, stride in strides.items()]
    return replace(store, address=affine(store.address.attr[0], terms))


def _in_chunks(
    kernel: Kernel, first: list[Store], finish: Kernel, over: frozenset[Expr], parts: int
) -> tuple[Kernel, Kernel]:
    part_axes, chunked, present = _chunks(memory_order(kernel, over), parts)
    inner = frozenset().union(*(chunked.get(each, each).axes for each in over)) - set(part_axes)
    order = [*part_axes, *memory_order(kernel, kernel.axes - over)]
    partials: dict[Expr, Store] = {}

    def stored(x: Expr) -> Expr:
        if x not in partials:
            partials[x] = materialize(kernel, x, order)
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
    elementwise = (_only_where(present, store) for store in Kernel(tuple(first)).substituted(chunked).stores)
    stores = (*elementwise, *partials.values())
    fresh = {each: axis(extent(each)) for each in order}  # two kernels never share an axis
    return Kernel(stores, partial=True), finish.with_roots(replaced(finish.roots, totals)).substituted(fresh)
