"""Lets a value be computed in the memory that it would otherwise be copied to, or from."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable

from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.steps import Call, Kernel, Step


class Uses:
    """The steps so far, and which of them touch each value."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.readers: dict[Value, list[int]] = defaultdict(list)
        self.writers: dict[Value, list[int]] = defaultdict(list)
        self.aliased: set[Value] = set()
        self.bases: dict[Buffer, Buffer] = {}  # what each scatter's result is an updated copy of

    def add(self, *steps: Step) -> None:
        for step in steps:
            for value in step.reads:
                self.readers[value].append(len(self.steps))
            for value in step.writes:
                self.writers[value].append(len(self.steps))
                self.aliased.update(value.aliases)
            if isinstance(step, Call) and not step.trusted:  # it may have kept them
                self.aliased.update(step.reads)
            self.steps.append(step)

    def can_overwrite(self, new: Buffer, old: Buffer) -> bool:
        """Whether nothing needs `old` once `new` starts to be written, but the element being replaced."""
        first = new.storage
        layouts = [(each.dtype, each.device, each.sizes, each.strides) for each in (new, old)]
        if layouts[0] != layouts[1] or old in self.aliased or not isinstance(first, Buffer):
            return False
        writers = self.writers[first]
        if first.source != "kernel" or not writers or new.barrier:
            return False
        if any(position >= writers[0] for position in self.writers[old]):
            return False
        later = [position for position in self.readers[old] if position >= writers[0]]
        return all(position in writers and self._updates(position, first, old) for position in later)

    def _updates(self, position: int, new: Buffer, old: Buffer) -> bool:
        kernel = self.steps[position]
        assert isinstance(kernel, Kernel)
        written = {store.address for store in kernel.stores if store.buffer is new}
        return all(load.args[0] in written for load in kernel.loads if load.attr is old)

    def move_into(self, argument: Buffer, final: Buffer, kept: Collection[Value]) -> bool:
        """Compute `final` in an argument's memory, with the scatters that lead from one to the other."""
        chain = [final]
        while chain[-1] in self.bases:
            chain.append(self.bases[chain[-1]])
        direct = [final, argument]
        for links in (chain, direct) if chain[-1] is argument else (direct,):
            pairs = list(itertools.pairwise(links))
            private = not any(new in kept or new in self.aliased for new, _ in pairs)
            if private and all(self.can_overwrite(new, old) for new, old in pairs):
                for first, old in [(new.storage, old) for new, old in pairs]:
                    first.overwrites = old
                return True
        return False

    def update_dead_results(self, kept: Collection[Value]) -> None:
        """A scatter into an eager call's result needs no copy, if that was its last use."""
        taken: set[Buffer] = set()
        for new, old in self.bases.items():
            free = old.source == "call" and old.owned and old not in kept and old not in taken
            if free and self.can_overwrite(new, old):
                new.storage.overwrites = old
                taken.add(old)

    def useful(self) -> Iterable[Step]:
        for step in self.steps:
            if not isinstance(step, Kernel):
                yield step
            elif (kernel := step.keeping(lambda store: not store.changes_nothing)).stores:
                yield kernel
