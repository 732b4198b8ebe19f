"""The loop IR: passes along the tile's looped dimension, and the statements that follow them.

An expression is computed where it is first needed, and keeps its value to the end of that pass, or for good
if that is outside any. Accumulators add these ops to those of ir/expr.py:

| op        | args      | attr         | value                                                       |
|-----------|-----------|--------------|-------------------------------------------------------------|
| variable  |           | name         | what was last assigned to it, in each lane of the tile      |
| counted   | condition | axes         | the condition, but false in lanes past the end of the axes  |
| lanes     | x         | (kind, axes) | x combined over all the tile's lanes along the axes         |
| folded    | x         |              | x in fewer lanes, each the sum of several of its own        |
| broadcast | x, like   |              | x, in as many lanes as `like` has                           |
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from fxfuse.ir.expr import Expr, walk
from fxfuse.ir.launches import Dim
from fxfuse.ir.printer import LOOSE, Names, Printer
from fxfuse.ir.steps import Store
from fxfuse.ir.text import indented

# A variable and its next value. No expression is used both before and after one of its variables changes.
Assignment = tuple[Expr, Expr]


@dataclass(frozen=True)
class Accumulator:
    """Each lane of the tile keeps a running result, and the lanes are combined after the loop."""

    reduction: Expr
    start: tuple[Assignment, ...]  # before the loop, to constants
    update: tuple[Assignment, ...]
    finish: tuple[Assignment, ...]
    results: Mapping[Expr, Expr]  # each reduction that it finds, and the variable that has it
    count: Expr | None = None  # a variable that doesn't depend on the values, and so needs fewer lanes


@dataclass(frozen=True)
class Evaluate:
    """Compute a value here, ahead of its use, unless it is still at hand."""

    value: Expr


@dataclass(frozen=True)
class AwaitLoads:
    """The stores that follow overwrite memory that is loaded above, perhaps for another lane."""

    stores: tuple[Store, ...]


Statement = Evaluate | Accumulator | AwaitLoads | Store


@dataclass(frozen=True)
class Pass:
    dim: Dim
    hoisted: tuple[Expr, ...]  # computed before the loop, as they don't change in it
    read_back: tuple[Store, ...]  # of earlier passes: their values are loaded, and not computed again
    body: tuple[Statement, ...]

    @property
    def accumulators(self) -> list[Accumulator]:
        return [each for each in self.body if isinstance(each, Accumulator)]


@dataclass(frozen=True)
class LoopNest:
    passes: tuple[Pass, ...]  # none, if the tile has no looped dimension
    rest: tuple[Statement, ...]
    bytes_moved: int  # by all the kernel's programs

    @property
    def accumulators(self) -> list[Accumulator]:
        return [accumulator for each in self.passes for accumulator in each.accumulators]

    @cached_property
    def results(self) -> dict[Expr, Expr]:
        return {x: variable for each in self.accumulators for x, variable in each.results.items()}

    @cached_property
    def roots(self) -> list[Expr]:
        """All that it assigns and stores."""
        assigned = [x for each in self.accumulators for _, x in each.start + each.update + each.finish]
        statements = [*(statement for each in self.passes for statement in each.body), *self.rest]
        return assigned + [x for s in statements if isinstance(s, Store) for x in (s.address, s.value)]

    @property
    def exprs(self) -> list[Expr]:
        """All that it computes, operands first."""
        return walk(self.roots, self.results.__contains__)

    def __str__(self) -> str:
        printer = _Printer(self)
        lines = [line for each in self.passes for line in printer.one_pass(each)]
        return "\n".join(lines + printer.statements(self.rest))


class _Printer(Printer):
    """Puts the line that defines each temporary where the nest computes it."""

    def __init__(self, nest: LoopNest) -> None:
        self.results, self.known = nest.results, set(nest.results)
        always_named = [x for x in nest.exprs if x.op == "load"] + [x for p in nest.passes for x in p.hoisted]
        super().__init__(nest.exprs, nest.roots + always_named, Names())
        self.definitions = {line.split(" = ")[0]: line for line in self.lines}

    def text(self, x: Expr, binding: int = LOOSE) -> str:
        x = self.results.get(x, x)
        return x.attr if x.op == "variable" else super().text(x, binding)

    def _spell(self, x: Expr) -> str:
        if x.op in ("lanes", "counted"):
            return f"{x.attr[0] + '_of_lanes' if x.op == 'lanes' else x.op}({self.text(x.args[0])})"
        return super()._spell(x)

    def define(self, *roots: Expr) -> list[str]:
        new = walk(roots, self.known.__contains__)
        self.known.update(new)
        return [self.definitions[name] for name in map(self.text, new) if name in self.definitions]

    def assign(self, pairs: Iterable[Assignment]) -> list[str]:
        return [line for to, x in pairs for line in (*self.define(x), f"{to.attr} = {self.text(x)}")]

    def one_pass(self, each: Pass) -> list[str]:
        lines = self.define(*each.hoisted) + self.assign(pair for a in each.accumulators for pair in a.start)
        outside = set(self.known)
        self.known.update(store.value for store in each.read_back)
        body = [f"read back {self.text(s.value)} from {self.names[s.buffer]}" for s in each.read_back]
        body += self.statements(each.body)
        self.known = outside
        header = f"for {', '.join(map(self.text, each.dim.axes))} in blocks of {each.dim.block}:"
        return [*lines, header, *indented(body), *self.assign(p for a in each.accumulators for p in a.finish)]

    def statements(self, statements: Iterable[Statement]) -> list[str]:
        lines: list[str] = []
        for each in statements:
            if isinstance(each, Store):
                place = f"{self.names[each.buffer]}[{self.text(each.address)}]"
                lines += [*self.define(each.address, each.value), f"{place} = {self.text(each.value)}"]
            elif isinstance(each, Accumulator):
                lines += self.assign(each.update)
            else:
                lines += self.define(each.value) if isinstance(each, Evaluate) else ["await loads"]
        return lines
