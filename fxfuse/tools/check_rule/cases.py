"""The inputs that `check_rule` tries."""

import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat.rewriting import overloads
from fxfuse.frontend.nodes import tensors_in
from fxfuse.frontend.rewrite.canonicalize import keyword, type_name
from fxfuse.frontend.rewrite.definitions import Rule
from fxfuse.frontend.rewrite.pattern import Pattern
from fxfuse.frontend.rewrite.sides import map_values
from fxfuse.frontend.rewrite.standard import regroups
from fxfuse.ir.dtypes import DTYPES, HALVES
from fxfuse.ir.steps import leaves
from fxfuse.tools.check_rule.hardships import Hardship, hardships

CONSTANTS = (2, 3, 0.5, 0, 1, -1, 0.0, 1.0, -4.0, 0.7, 8, 0.1, 7, -2.5)
POWERS_OF_TWO = tuple(2.0**n for n in (-149, -127, -20, 14, 16, 127, 200))
EXTREME_CONSTANTS = (-0.0, 1e-8, 1e30, math.inf, math.nan, *POWERS_OF_TWO)
SPECIAL = (0.0, -0.0, 1.0, -1.0, 0.5, -2.0, 3.0, math.inf, -math.inf, math.nan)
SWEEP = 1 << 16  # every 16-bit value
SEARCHES, ENOUGH = 1500, 8  # tries at shapes that a pattern accepts, and how many to keep
MIXED = 40  # cases in which each tensor has a dtype of its own
HARD_LAYOUTS = 2  # how many layouts' worth of hardships to try, however many layouts share them
LONG_SUM, MOST_ELEMENTS = 1 << 14, 1 << 17  # terms in a long sum, and elements in one of its operands
_SORTS = {
    "Tensor": "tensor",
    "List[Tensor]": "tensors",
    "ScalarType": "dtype",
    "bool": "flag",
    "List[int]": "ints",
}


@dataclass(frozen=True)
class Blank:
    """A tensor that is yet to be filled. With no dtype, it takes the one being tried."""

    shape: tuple[int, ...]
    dtype: torch.dtype | None = None
    values: Callable[[Tensor], Tensor] | None = None  # makes them valid, as a variance must be positive


Layout = dict[str, Any]  # a rule's arguments, with blanks for tensors
Fill = str | Hardship  # the values to fill them with


def has_gradients(how: Fill) -> bool:
    """Whether they can be compared. Those of huge values overflow or not by the order of their sums."""
    return (how.kind if isinstance(how, Hardship) else how) not in ("extreme", "huge")


class Cases:
    def __init__(self, rule: Rule, pattern: Pattern, device: str) -> None:
        self.rule, self.pattern, self.device = rule, pattern, device
        self.random, self.generator = random.Random(0), torch.Generator().manual_seed(0)
        self.sorts = {name: self._sorts(name) for name in pattern.variables}
        # Numbers that the author wrote are where guards and kinks lie.
        written = [*rule.replacement.__code__.co_consts]
        fx.node.map_aggregate([(call.args, call.kwargs) for call in pattern.calls.values()], written.append)
        self.numbers = [x for x in written if type(x) in (int, float) and math.isfinite(x)]

    def layouts(self, admits: Callable[[dict[str, Any]], bool]) -> list[Layout]:
        """The rule's own examples, or else some shapes and constants that it takes, found by trial."""
        names = self.pattern.variables
        blank = lambda *shape, dtype=None, values=None: Blank(shape, dtype, values)
        given = self.rule.examples(blank) if self.rule.examples else ()
        found = [{name: each[name] for name in names} for each in given if set(names) <= set(each)]
        if found:
            return list({repr(each): each for each in found}.values())
        for attempt in range(SEARCHES):
            layout = self._guess(attempt)
            dtype = DTYPES[0] if attempt % 2 else self.random.choice(DTYPES)
            if layout not in found and admits(self.fill(layout, dtype, "ordinary")):
                found.append(layout)
                if len(found) == ENOUGH:
                    break
        return found

    def variations(self, layouts: list[Layout]) -> Iterator[tuple[Layout, torch.dtype, tuple[Fill, ...]]]:
        """Each layout to try, with a dtype and the ways to fill it. The tamest comes first."""
        exact = self.rule.numerics == "exact"
        wild = ("extreme",) if exact else ()
        tame = ("ordinary", "positive") if self.rule.numerics == "relaxed" else ("ordinary", "sprinkled")
        tensors = {name: value for name, value in layouts[0].items() if isinstance(value, Blank)}
        long = lambda size: layouts[0] | {name: replace(x, shape=(size,)) for name, x in tensors.items()}
        for dtype in DTYPES:
            for layout in layouts:
                yield layout, dtype, (*tame, *wild)
            if self.rule.numerics != "relaxed" and not self.rule.examples:
                yield long(4096), dtype, ("ordinary", "special")
                yield long(SWEEP), dtype, wild
            for name in self.pattern.variables if not self.rule.examples else ():
                for value in self._values(name, layouts[0][name], exact):
                    if value not in EXTREME_CONSTANTS:
                        yield {**layouts[0], name: value}, dtype, ("ordinary",)
                    yield {**long(SWEEP if dtype.itemsize == 2 else 4096), name: value}, dtype, wild
        if len(tensors) > 1:
            for layout in itertools.islice(itertools.cycle(layouts), MIXED // len(self.rule.patterns) + 1):
                blanks = {name: x for name, x in layout.items() if isinstance(x, Blank) and not x.dtype}
                mixed = {name: replace(x, dtype=self.random.choice(DTYPES)) for name, x in blanks.items()}
                yield {**layout, **mixed}, DTYPES[0], ("ordinary", *wild)
        if self.rule.numerics == "reorder":
            yield from self._hard_variations(layouts)

    def _hard_variations(
        self, layouts: list[Layout]
    ) -> Iterator[tuple[Layout, torch.dtype, tuple[Fill, ...]]]:
        """Sums that show a narrow accumulator. There is nothing to judge float64 by, so it is left out."""
        share = math.ceil(len(layouts) / HARD_LAYOUTS)
        long = next(filter(None, map(self._lengthened, layouts)), None)
        # Another grouping has other intermediates and sums of other lengths. They overflow elsewhere, and
        # say little in a dtype that is its own accumulator.
        overflow = not regroups(self.pattern)
        for dtype in (*HALVES, torch.float32) if overflow else (torch.bfloat16,):
            for position, layout in enumerate(layouts):
                every = hardships([len(x.shape) for x in _blanks(layout)], overflow)
                yield layout, dtype, tuple(every[position % share :: share])
            if long:
                dominant = (Hardship("dominant", position) for position in range(len(_blanks(long))))
                yield long, dtype, ("positive", *dominant)

    def _lengthened(self, layout: Layout) -> Layout | None:
        """The layout with long sums: some sizes are multiplied that the result's shape doesn't show."""
        sizes = sorted({size for x in _blanks(layout) for size in x.shape if size > 1})
        shape = self._result_shape(layout)
        largest = lambda layout: max(math.prod(x.shape) for x in _blanks(layout))
        for chosen in (each for count in range(1, 7) for each in itertools.combinations(sizes, count)):
            if shape is None or set(chosen) & set(shape):
                continue
            factor = LONG_SUM // max(chosen)
            while factor > 1 and largest(_stretched(layout, chosen, factor)) > MOST_ELEMENTS:
                factor //= 2
            if self._result_shape(long := _stretched(layout, chosen, factor)) == shape:
                return long
        return None

    def _result_shape(self, layout: Layout) -> list[int] | None:
        """The sizes of all its results. None if the pattern doesn't take these arguments."""
        empty = lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Blank) else x
        try:
            results = tensors_in(self.pattern.evaluate(map_values(layout, empty)))
            return [size for x in results for size in x.shape]
        except Exception:
            return None

    def fill(self, layout: Layout, dtype: torch.dtype, how: Fill) -> dict[str, Any]:
        position = itertools.count()
        kinks = [*self.numbers, *(x for x in layout.values() if type(x) in (int, float))]

        def make(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return [make(name, item) for item in value]
            if not isinstance(value, Blank):
                return value
            x = draw(name, value)
            numbers = x.byte() if x.dtype is torch.bool else x  # which has no `abs`
            return value.values(numbers).to(x.dtype) if value.values else x

        def draw(name: str, value: Blank) -> Tensor:
            if "index" in self.sorts[name]:
                return torch.randint(0, 2, value.shape, generator=self.generator)
            chosen = value.dtype or self._dtype_for(name, dtype)
            if isinstance(how, Hardship) and chosen.is_floating_point:
                return how.values(value.shape, chosen, next(position), self.generator)
            plain = how if isinstance(how, str) else "ordinary"
            flat = self._numbers(math.prod(value.shape), chosen, plain, next(position), kinks)
            return flat.view(value.shape)

        values = {name: make(name, value) for name, value in layout.items()}
        return map_values(values, lambda x: x.to(self.device) if isinstance(x, Tensor) else x)

    def _numbers(self, count: int, dtype: torch.dtype, how: str, position: int, kinks: list[float]) -> Tensor:
        rng = self.generator
        if dtype is torch.bool:
            return torch.rand(count, generator=rng) < 0.5
        if how == "extreme":
            # Random bits reach every exponent. Copies of them, and the special values, meet each other too.
            x = torch.randint(0, 256, (count * dtype.itemsize,), generator=rng, dtype=torch.uint8).view(dtype)
            if dtype.itemsize == 2 and count == SWEEP and position == 0:
                return torch.arange(-SWEEP // 2, SWEEP // 2, dtype=torch.int16).view(dtype)
            x[count // 2 :: 2] = self._numbers(count, dtype, "ordinary", position, kinks)[count // 2 :: 2]
            return self._scatter(x, _limits(dtype), 0.25)
        if not dtype.is_floating_point:
            return torch.randint(-9 * dtype.is_signed, 10, (count,), generator=rng).to(dtype)
        x = torch.randn(count, generator=rng, dtype=torch.float64)
        x = (x.abs() + 0.25 if how == "positive" else x).to(dtype)
        special = torch.tensor([*SPECIAL, *(k for k in kinks if abs(k) < 100)], dtype=torch.float64).to(dtype)
        return self._scatter(x, special, {"special": 0.8, "sprinkled": 2 / max(count, 4)}.get(how, 0))

    def _scatter(self, x: Tensor, values: Tensor, share: float) -> Tensor:
        picks = values[torch.randint(len(values), x.shape, generator=self.generator)]
        return torch.where(torch.rand(x.shape, generator=self.generator) < share, picks, x)

    def _dtype_for(self, name: str, dtype: torch.dtype) -> torch.dtype:
        """`dtype`, unless this argument's guard admits no such tensor but others do, as for a mask."""
        if "mask" in self.sorts[name]:
            return torch.bool
        guards = [guard for guard in self.rule.guards.get(name, ()) if guard.sort == "tensor"]
        fits = lambda each: any(guard.admits(torch.empty(0, dtype=each)) for guard in guards)
        alone = sum("tensor" in sorts for sorts in self.sorts.values()) == 1
        return dtype if alone or not guards else next(filter(fits, (dtype, *DTYPES)), dtype)

    def _values(self, name: str, current: Any, exact: bool) -> list[Any]:
        """The other values to try for an argument, one at a time."""
        if "const" in self.sorts[name]:
            return [*self.numbers, *CONSTANTS, *(EXTREME_CONSTANTS if exact else ())]
        return list(DTYPES) if isinstance(current, torch.dtype) else []

    def _guess(self, attempt: int) -> Layout:
        pick = self.random.choice
        sizes = [int(x) for x in self.numbers if 1 < x <= 4096 and x == int(x)] if attempt % 5 == 4 else []
        sizes = [pick(sizes or [3, 5]), pick([16, 24, 37])]
        sizes = [12, 24] if attempt % 7 == 6 else sizes  # two of the one concatenate to the other
        rank = pick([1, 2, 2, 2, 3, 4] if max(sizes) < 40 else [1, 2])
        rank = 2 if rank > 2 and attempt % 2 else rank
        base = tuple(pick(sizes) if dim >= rank - 2 else pick([2, 3]) for dim in range(rank))
        broadcast = lambda: tuple(pick([size, size, 1]) for size in base[self.random.randint(0, rank) :])
        other = lambda: (*base[:-2], *(pick(sizes) for _ in base[-2:]))
        styles = [[lambda: base], [lambda: base, broadcast], [other], [other, other, lambda: (pick(sizes),)]]
        shape = lambda: pick(styles[attempt // 2 % 4 if attempt > 1 else 0])()
        makers: dict[str, Callable[[], Any]] = {
            **dict.fromkeys(("tensor", "mask", "index"), lambda: Blank(shape())),
            "tensors": lambda: [Blank(shape()) for _ in range(pick([2, 3]))],
            "const": lambda: pick([*self.numbers, *CONSTANTS]),
            "dim": lambda: self.random.randrange(rank),
            "dims": lambda: self.random.sample(range(rank), pick([1, rank])),
            "ints": lambda: pick([[-1], list(base), list(base[-1:]), list(base[::-1])]),
            "dtype": lambda: pick(DTYPES),
            "flag": lambda: pick([False, True]),
        }
        # An argument that may be a tensor or a number starts as a tensor.
        choices = 2 if attempt > 3 else 1
        sort = lambda sorts: pick([each for each in sorts if each in makers][:choices] or ["const"])
        return {name: makers[sort(sorts)]() for name, sorts in self.sorts.items()}

    def _sorts(self, name: str) -> list[str]:
        """What a variable may be, by its annotation or else by the ops that it is passed to."""
        # A plain `Tensor` or `int` says less than its use does: it may be a mask, or a dim.
        guards = [guard for guard in self.rule.guards.get(name, ()) if guard.name not in ("Tensor", "int")]
        if declared := [guard.sort for guard in guards if guard.sort]:
            return declared
        uses = []
        for node, call in self.pattern.calls.items():
            for key, value in (item for form in self.pattern.forms[node] for item in form.items()):
                listed = isinstance(value, list | tuple)
                given = value if listed else [value]
                if any(getattr(x, "op", "") == "placeholder" and x.target == name for x in given):
                    uses.append(_sorts_of(call.op, key, listed))
        common = [sort for sort in (uses[0] if uses else ()) if all(sort in each for each in uses)]
        return common or (uses[0] if uses else ["tensor"])


def _blanks(layout: Layout) -> list[Blank]:
    return [x for x in leaves(list(layout.values())) if isinstance(x, Blank)]


def _stretched(layout: Layout, sizes: tuple[int, ...], factor: int) -> Layout:
    longer = lambda shape: tuple(size * factor if size in sizes else size for size in shape)
    return map_values(layout, lambda x: replace(x, shape=longer(x.shape)) if isinstance(x, Blank) else x)


@functools.cache
def _sorts_of(op: str, key: Any, listed: bool) -> list[str]:
    if key in ("condition", "mask", "index"):
        return ["index" if key == "index" else "mask"]
    if isinstance(key, str) and (key.startswith("dim") or key.endswith("_dim")):
        return ["dim"] if key != "dims" or listed else ["dims"]
    types = [x for schema, _ in overloads(op) for x in schema.arguments if keyword(op, x.name) == key]
    sorts = {_SORTS.get(type_name(each), "const") for each in types}
    if listed:
        return ["tensor" if "tensors" in sorts else "const"]
    return sorted(sorts, key=lambda sort: (sort != "tensor", sort)) or ["tensor", "const"]


def _limits(dtype: torch.dtype) -> Tensor:
    if not dtype.is_floating_point:
        ints = torch.iinfo(dtype)
        return torch.tensor([ints.min, ints.max, 0, 1, 2, max(ints.min, -1)], dtype=dtype)
    floats = torch.finfo(dtype)
    edges = [floats.max, floats.tiny, floats.tiny * floats.eps, 1 + floats.eps]
    return torch.tensor([*SPECIAL, *edges, *(-edge for edge in edges)], dtype=dtype)
