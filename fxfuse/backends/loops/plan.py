"""From a tiled kernel to its loop IR."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from fxfuse.backends.loops.accumulators import accumulator, running
from fxfuse.backends.loops.nest import Accumulator, AwaitLoads, Evaluate, LoopNest, Pass, Statement
from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.expr import INDEX, TRUE, Expr, is_scan, walk
from fxfuse.ir.index import is_strided, transform
from fxfuse.ir.launches import Dim, Tiled
from fxfuse.ir.reductions import CENTRE, centre_of
from fxfuse.ir.steps import Kernel, Store
from fxfuse.ir.traffic import nbytes


def plan_loops(
    tiled: Tiled,
    overwriting: Collection[Value],
    ragged: Collection[Dim],
    crowded: bool = False,
    scratch: Collection[Value] = (),
) -> LoopNest:
    """`overwriting` are the buffers whose memory the kernel also reads, under another name.

    The last block of a `ragged` dimension may reach past its end. A `crowded` tile has no registers to spare.
    What is stored in a `scratch` buffer is there to be read back.
    """
    if tiled.kernel.combines:
        tiled = replace(tiled, kernel=Kernel(tuple(store.spelled_out() for store in tiled.kernel.stores)))
    planner = _Planner(tiled, overwriting, ragged, crowded, scratch)
    passes = planner.passes(tiled.loop) if tiled.loop else []
    rest = planner.rest()
    # Windows overlap, but one pass fetches no more than the whole buffer.
    moved = sum(min(touched, buffer.nbytes) for (_, _, buffer), touched in planner.touched.items())
    return LoopNest(tuple(passes), tuple(rest), moved)


class _Planner:
    def __init__(
        self,
        tiled: Tiled,
        overwriting: Collection[Value],
        ragged: Collection[Dim],
        crowded: bool,
        scratch: Collection[Value],
    ) -> None:
        self.scratch = scratch
        self.kernel, self.overwriting, self.ragged, self.crowded = tiled.kernel, overwriting, ragged, crowded
        self.loop_axes = frozenset(tiled.loop.axes if tiled.loop else ())
        self.finished: set[Expr] = set()  # the reductions that the passes so far have found
        self.kept: set[Expr] = set()  # those, and all else that has been computed outside a loop
        self.accumulators: Counter[str] = Counter()  # of each kind
        self.touched: Counter[tuple[int | None, str, Buffer]] = Counter()

    def is_looped(self, x: Expr) -> bool:
        return x.op == "reduce" and bool(x.attr[1] & self.loop_axes) and not is_scan(x)

    def is_in_place(self, store: Store) -> bool:
        return store.buffer in self.overwriting or any(
            load.attr.storage is store.buffer.storage for load in self.kernel.loads
        )

    def passes(self, dim: Dim) -> list[Pass]:
        """One pass for the reductions that wait for no other, one for those that wait for them, and on."""
        ready: dict[Expr, int] = {}  # how many passes it takes to know each value
        for x in walk(self.kernel.roots):
            ready[x] = max((ready[arg] for arg in x.args), default=0) + self.is_looped(x)
        stores = [store for store in self.kernel.stores if store.axes & self.loop_axes]
        earliest = [max(ready[store.value], ready[store.address]) for store in stores]
        last = max(earliest + [ready[x] - 1 for x in self.kernel.reductions])
        passes = []
        stored: dict[Expr, Store] = {}
        for number in range(last + 1):
            due = [s for s, at in zip(stores, earliest) if number == (last if self.is_in_place(s) else at)]
            reductions = [x for x in ready if self.is_looped(x) and ready[x] == number + 1]
            passes.append(self.one_pass(dim, number, reductions, due, stored))
            stored |= {store.value: store for store in due if self.is_worth_reading_back(store)}
        return passes

    def is_worth_reading_back(self, store: Store) -> bool:
        """Whether that takes fewer loads than to compute its value again."""
        streams = [load for load in store.value.loads if load.axes == self.kernel.axes]
        return store.buffer in self.scratch or (len(streams) > 1 and is_strided(store.address))

    def one_pass(
        self, dim: Dim, number: int, reductions: list[Expr], stores: list[Store], stored: dict[Expr, Store]
    ) -> Pass:
        roots = [arg for x in reductions for arg in x.args] + Kernel(tuple(stores)).roots
        is_at_hand = lambda x: x in self.kept or x in stored
        needed = walk(roots, is_at_hand)
        used = dict.fromkeys([*roots, *(arg for x in needed for arg in x.args)])
        read_back = [stored[x] for x in used if x in stored]
        hoisted = self.hoist(needed)
        computed = walk(roots, is_at_hand)
        self.count_bytes(number, [*computed, *(store.load for store in read_back)], stores)

        found_on_the_way = {centre_of(x) for x in reductions if x.attr[0] in CENTRE}
        accumulators = [self.accumulate(x) for x in reductions if x not in found_on_the_way]
        self.finished.update(x for each in accumulators for x in each.results)
        self.kept |= self.finished
        stores, carries = self.with_running_scans(stores, dim, is_at_hand)
        body = *self.early_loads(computed), *accumulators, *self.in_order(stores), *carries
        return Pass(dim, tuple(hoisted), tuple(read_back), body)

    def with_running_scans(
        self, stores: list[Store], dim: Dim, is_at_hand: Callable[[Expr], bool]
    ) -> tuple[list[Store], list[Accumulator]]:
        """Each pass that stores what needs a scan runs it anew."""
        carries: list[Accumulator] = []

        def visit(x: Expr) -> Expr:
            if not is_scan(x):
                return x
            value, carry = running(x, self.name(x.attr[0]), dim.block)
            carries.insert(0, carry)  # a scan of this one needs the old carry for its own update
            return value

        kernel = Kernel(tuple(stores))
        if kernel.scans:
            kernel = kernel.with_roots(transform(kernel.roots, visit, is_at_hand))
        return list(kernel.stores), carries

    def name(self, kind: str) -> str:
        self.accumulators[kind] += 1
        return f"{kind}_{self.accumulators[kind] - 1}"

    def hoist(self, needed: list[Expr]) -> list[Expr]:
        """The operands of the loop's work that don't change in it."""
        operands = (arg for user in needed if user.axes & self.loop_axes for arg in user.args)
        fixed = [x for x in dict.fromkeys(operands) if not x.axes & self.loop_axes and x not in self.kept]
        hoisted = [x for x in fixed if x.op != "const" and x.dtype != INDEX]
        computed = walk(hoisted, self.kept.__contains__)
        self.count_bytes(None, computed, [])
        self.kept.update(computed)
        return hoisted

    def accumulate(self, x: Expr) -> Accumulator:
        (kind, over), counted = x.attr, x.args[1]
        if counted is not TRUE or any(dim.axes[0] in over for dim in self.ragged):
            counted = Expr("counted", (counted,), counted.dtype, over)
        return accumulator(x, self.name(kind), counted)

    def rest(self) -> list[Statement]:
        stores = [store for store in self.kernel.stores if not store.axes & self.loop_axes]
        needed = walk(Kernel(tuple(stores)).roots, self.finished.__contains__)
        self.count_bytes(None, (x for x in needed if x not in self.kept), stores)
        # Hoisted loads are among these, for a back end that has kept them only in the loop's shape.
        return [*self.early_loads(needed), *self.in_order(stores)]

    def early_loads(self, computed: list[Expr]) -> list[Evaluate]:
        """A compiler can't move a load above a store, so issue them all first, while registers allow."""
        loads = [x for x in computed if x.op == "load" and not x.reductions]
        reduced = {load for x in self.kernel.reductions for load in x.loads}
        if reduced and self.crowded:
            loads = [load for load in loads if load in reduced]
        return [Evaluate(load) for load in loads]

    def in_order(self, stores: Sequence[Store]) -> list[Statement]:
        """Those that wait for the fewest reductions come first, and those in place after every load."""
        in_place = [store for store in stores if self.is_in_place(store)]
        others = sorted((s for s in stores if s not in in_place), key=lambda s: len(s.value.reductions))
        barrier = [AwaitLoads(tuple(in_place))] if in_place else []
        return [*others, *(Evaluate(store.value) for store in in_place), *barrier, *in_place]

    def count_bytes(self, number: int | None, computed: Iterable[Expr], stores: Iterable[Store]) -> None:
        """Of the pass with this number, or with None, of all that is outside the passes."""
        for x in computed:
            if x.op == "load" and not is_passed_by_value(x.attr, self.kernel):
                self.touched[number, "load", x.attr] += nbytes(x.attr, x.args[0])
        for store in stores:
            self.touched[number, "store", store.buffer] += nbytes(store.buffer, store.address)


def is_passed_by_value(buffer: Buffer, kernel: Kernel) -> bool:
    """Whether it is a CPU scalar in a kernel for another device, which the host reads."""
    return buffer.device != kernel.stores[0].buffer.device
