"""The forms that a kernel can take.

- Elementwise: every store covers every axis.
- A reduction over one set of axes: a store covers every axis, or those that are left.
- Rows and columns: reductions along a persistent row, which is held whole, and others over all the rows.
  Nothing in the kernel can use a column's total, but to finish and store it.
- A reduction over one axis, with scans along it. Only stores and other scans use those.
"""

from collections.abc import Callable, Sequence

from fxfuse.ir.expr import Expr, in_order, is_scan, walk
from fxfuse.ir.hardware import Hardware
from fxfuse.ir.index import extent, transform
from fxfuse.ir.reductions import in_registers, one_pass
from fxfuse.ir.sizes import power_of_two_above
from fxfuse.ir.steps import Kernel, volume
from fxfuse.ir.traffic import fast_axes

# Both are judgement, to bound a kernel's live values and its compile time.
MOST_ACCESSES = 48
MOST_NODES = 256  # the largest regions in real models have about a hundred ops


def fusion_illegal_reason(kernel: Kernel, hardware: Hardware) -> str | None:
    """Why one kernel can't compute these stores."""
    sets = kernel.reduced
    covers = {kernel.axes} | {kernel.axes - over for over in sets}
    if len(sets) > 1 and (len(sets) > 2 or not sets <= covers or kernel.has_segments):
        return "they reduce over different axes"
    if any(store.axes not in covers for store in kernel.stores):
        return "one is broadcast into the other"
    if kernel.scans and (len(sets) > 1 or splits_a_scan(kernel)):
        return "a scan runs along one axis"
    if any(is_scan(inner) for x in kernel.reductions if not is_scan(x) for inner in x.args[0].reductions):
        return "one reduces what the other scans"
    if len(sets) == 2:
        row = row_of(kernel)
        if row is None:
            return "each waits for a reduction across the other's"
        static = all(isinstance(extent(each), int) for each in row)
        strided = any(each not in row for each in fast_axes(kernel))
        if not static or strided or not hardware.row_fits(kernel, row, power_of_two_above(volume(row))):
            return "the row is too long to hold beside the column totals"
    return None


def splits_a_scan(kernel: Kernel) -> bool:
    """Its axes would then have no order."""
    return any(len(x.attr[1]) > 1 for x in kernel.scans)


def oversized(kernel: Kernel) -> str | None:
    large = len(kernel.accesses) > MOST_ACCESSES or len(kernel.origins) > MOST_NODES
    return "the kernel would be too large" if large else None


def row_of(kernel: Kernel) -> frozenset[Expr] | None:
    """Of a kernel's two sets of reduced axes, the one that is persistent."""

    def can_be_last(over: frozenset[Expr]) -> bool:
        users = [each.args[0] for each in kernel.reductions]
        users += [x for store in kernel.stores if store.axes & over for x in (store.address, store.value)]
        return not any(each.attr[1] == over for x in users for each in x.reductions)

    fast = set(fast_axes(kernel)[:1])
    first, second = sorted(kernel.reduced, key=lambda over: (not over & fast, in_order(over)[0].serial))
    return first if can_be_last(second) else second if can_be_last(first) else None


def reduced_axes(kernel: Kernel) -> tuple[frozenset[Expr], frozenset[Expr]]:
    """Those that can be looped over or split, and the persistent row's if it has two sets, or else none."""
    row = row_of(kernel) if len(kernel.reduced) == 2 else None
    (over,) = kernel.reduced - {row}
    return over, row or frozenset()


def with_loop_over(kernel: Kernel, looped: frozenset[Expr]) -> Kernel:
    """With the one-pass forms of its reductions along these axes, and the persistent forms of its others."""

    def visit(x: Expr) -> Expr:
        if x.op != "reduce":
            return x
        return one_pass(x) if x.attr[1] & looped else in_registers(x)

    return kernel.with_roots(transform(kernel.roots, visit, lambda x: not x.reductions))


def needs_second_pass(kernel: Kernel, over: frozenset[Expr]) -> bool:
    """Whether anything that is computed along the axes needs a reduction's result."""
    stored = [store.value for store in kernel.stores if store.axes & over]
    along = [*stored, *(each.args[0] for each in kernel.reductions)]
    return any(not is_scan(each) for x in along for each in x.reductions)


def frontier(roots: Sequence[Expr], wanted: Callable[[Expr], bool]) -> list[Expr]:
    """The outermost expressions that are `wanted`."""
    outside = walk(roots, wanted)
    return list(dict.fromkeys(filter(wanted, [*roots, *(arg for x in outside for arg in x.args)])))
