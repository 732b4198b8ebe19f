"""Checks what every stage takes for granted about a graph. The tests run it after each one."""

from collections import Counter
from collections.abc import Iterator

import torch

from fxfuse.ir.buffers import Buffer, Value, View, versions
from fxfuse.ir.expr import INDEX, Expr, walk
from fxfuse.ir.index import ZERO, always_inside, bounds, extent, is_strided, substitute, transform
from fxfuse.ir.primitives import PRIMITIVES
from fxfuse.ir.sizes import hint, is_early
from fxfuse.ir.steps import Graph, Kernel, values_in


def verify(graph: Graph) -> list[str]:
    """What is wrong with it, if anything."""
    kernels = [step for step in graph.steps if isinstance(step, Kernel)]
    faults = [f"{fault}, in\n{kernel}" for kernel in kernels for fault in kernel_faults(kernel)]
    return [*faults, *order_faults(graph)]


def kernel_faults(kernel: Kernel) -> Iterator[str]:
    yield from (f"{x} has the wrong types" for x in walk(kernel.roots) if not _is_well_typed(x))
    for buffer, address in kernel.accesses:
        if _can_stray(buffer, address):
            yield f"an access to {buffer} is out of bounds"
    for store in kernel.stores:
        if store.value.dtype != store.buffer.held_as:
            yield f"a {store.value.dtype} is stored in {store.buffer}"
        if store.combines and (len(kernel.stores) > 1 or not store.buffer.overwrites):
            yield f"the store that combines into {store.buffer} isn't alone, or has nothing to start from"
        if is_strided(store.address) and not store.combines:  # the user's indices may collide
            if not store.value.axes <= store.address.axes:
                yield f"the value for {store.buffer} has an axis that is out of scope"
            if _repeats(store.buffer, store.address):
                yield f"two elements are stored at one address of {store.buffer}"
    if any(len(x.attr[1]) != 1 for x in kernel.scans):
        yield "a scan has several axes"
    if kernel.races() and _simplified(kernel).races():
        yield "a store races with another access"


def _simplified(kernel: Kernel) -> Kernel:
    """Without two safe things that splitting and tiling add, and that `races` can't tell from a scatter.

    One is the guard of a ragged chunk. The other is a variance's load of the first element of its row, which
    the program that overwrites the row makes before any store.
    """
    unguard = lambda x: x.args[0] if x.op == "within" and x.args[0].op == "affine" else x
    kernel = kernel.with_roots(transform(kernel.roots, unguard))
    along = [(load, over) for load in kernel.loads for over in kernel.reduced if over <= load.axes]
    row_of_first = {substitute([load], dict.fromkeys(over, ZERO))[0]: load for load, over in along}
    return kernel.with_roots(transform(kernel.roots, lambda x: row_of_first.get(x, x)))


def _is_well_typed(x: Expr) -> bool:
    types = [arg.dtype for arg in x.args]
    match x.op:
        case "load":
            return x.args[0].op == "affine" and x.dtype == x.attr.held_as
        case "affine":
            return all(term.op in ("axis", "within", "quot", "rem") for term in x.args)
        case "bitcast":
            return types[0].itemsize == x.dtype.itemsize
        case "reduce":
            return types == [x.dtype, torch.bool] and all(each.op == "axis" for each in x.attr[1])
        case "assert" | "within" | "after":
            return types[-1] == torch.bool
        case "where":
            return types == [torch.bool, x.dtype, x.dtype]
        case op if op in PRIMITIVES:
            rule = PRIMITIVES[op]
            is_taken = types[0] in rule.takes or (types[0] == INDEX and torch.int32 in rule.takes)
            return is_taken and types == types[:1] * rule.arity and x.dtype == (rule.result or types[0])
    return True


def _can_stray(buffer: Buffer, address: Expr) -> bool:
    """At the traced sizes. A guarded index counts for its range, as the access is skipped outside that."""
    if always_inside(address, buffer.span):  # an expression that is shared with an older graph has its hints
        return False
    low, high = bounds(address)
    is_made = all(hint(extent(term)) > 0 for term in address.args)
    is_known = all(map(is_early, (low, high, buffer.span)))  # other sizes' hints are guesses
    return is_made and is_known and (hint(low) < 0 or hint(high) >= hint(buffer.span))


def _repeats(buffer: Buffer, address: Expr) -> bool:
    sizes = tuple(hint(extent(term)) for term in address.args)
    strides = tuple(abs(hint(stride)) for stride in address.attr[1])
    return 0 not in sizes and not View(buffer, buffer.dtype, sizes, strides).has_distinct_elements()


def order_faults(graph: Graph) -> Iterator[str]:
    """Each value must be read after its last piece is written, and before its memory is overwritten."""
    unwritten = Counter(value for step in graph.steps for value in step.writes)  # pieces to come
    written = {*graph.inputs, *graph.constants}
    successors: dict[Value, Value] = {}  # what each overwritten value's memory holds now
    kernels = {at: step for at, step in enumerate(graph.steps) if isinstance(step, Kernel)}
    in_pieces = {store.buffer for kernel in kernels.values() for store in kernel.stores if not store.is_whole}
    uses = [(step.reads, step.writes) for step in graph.steps] + [(values_in(graph.outputs), ())]
    for position, (reads, writes) in enumerate(uses):
        for value in reads:
            is_empty = isinstance(value, Buffer) and value.nbytes == 0
            if unwritten[value] or (written.isdisjoint(versions(value)) and not is_empty):
                yield f"step {position} reads {value} before it is written"
        # A buffer that is updated in pieces keeps its old elements elsewhere, and a kernel may load those.
        spared = in_pieces if position in kernels else ()
        stale = [value for value in reads if value in successors and successors[value] not in spared]
        for value in stale + [value for value in writes if value in successors]:
            yield f"step {position} uses {value} after {successors[value]} has overwritten it"
        unwritten.subtract(writes)
        written.update(writes)
        successors |= {old: value for value in writes for old in versions(value.overwrites)}
