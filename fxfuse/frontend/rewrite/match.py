"""Finding a pattern at a node of the graph."""

import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from fxfuse._compat.rewriting import faking
from fxfuse.frontend.nodes import is_tensor, tensors_given, value_of
from fxfuse.frontend.rewrite.canonicalize import kind_of
from fxfuse.frontend.rewrite.facts import RETIRED, SCALARS, Facts, Kind
from fxfuse.frontend.rewrite.pattern import Pattern
from fxfuse.lower.nodes import nodes_in

_DIMS = ("dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim")
_ADDS_A_DIM = ("unsqueeze", "unsqueeze_copy", "stack", "diag_embed")

# (part of the pattern, part of the graph, the node that it is an argument of, the parameter's name)
Goal = tuple[Any, Any, fx.Node, Any]
OnMiss = Callable[[int, fx.Node, str], None]


@dataclass(frozen=True)
class Match:
    pattern: Pattern
    nodes: tuple[fx.Node, ...]  # the root comes first
    bound: dict[str, Any]  # nodes, constants, and lists of them
    roots: tuple[fx.Node, ...]  # one for each of the pattern's results

    @property
    def root(self) -> fx.Node:
        return self.nodes[0]

    def inputs(self) -> list[fx.Node]:
        return list(dict.fromkeys(nodes_in(list(self.bound.values()))))

    def values(self, value: Callable[[fx.Node], Any] = value_of) -> dict[str, Any]:
        """What the replacement is called with."""

        def unwrap(arg: Any) -> Any:
            return [unwrap(item) for item in arg] if type(arg) is list else fx.map_arg(arg, value)

        return {name: unwrap(arg) for name, arg in self.bound.items()}

    def dying(self) -> set[fx.Node]:
        """The matched nodes that nothing will need once the roots are replaced."""
        dead, inputs = set(self.roots), set(self.inputs())
        for node in sorted(set(self.nodes) - inputs, reverse=True):
            if all(user in dead for user in node.users):
                dead.add(node)
        return dead


class Matcher:
    """Matches one pattern. `on_miss` hears of each dead end, and of how many ops had matched before it."""

    def __init__(self, pattern: Pattern, facts: Facts, on_miss: OnMiss | None = None) -> None:
        self.pattern, self.facts, self.on_miss = pattern, facts, on_miss

    def at(self, root: fx.Node) -> Iterator[Match]:
        return self._solve([(self.pattern.root, root, root, None)], {}, (), [])

    def _solve(self, goals: list[Goal], bound: dict, nodes: tuple, later: list[Goal]) -> Iterator[Match]:
        """`bound` has the variables so far, by name, and the node of each of the pattern's roots."""
        while goals:
            goal = want, got, user, name = goals.pop()
            if not isinstance(want, fx.Node):
                wants, gots = _items(want), _items(got)
                if name in _DIMS and (wants is None) != (gots is None):
                    wants, gots = wants or [want], gots or [got]  # dim=1 is dim=[1]
                if wants is not None and gots is not None and len(wants) == len(gots):
                    goals += [(a, b, user, name) for a, b in zip(wants, gots)]
                elif not self._equal(want, got, user, name):
                    return self._miss(nodes, user, "its `{}` is {}, not {}", name, got, want)
            elif want in self.pattern.derived:
                later = [*later, goal]
            elif want.op == "placeholder":
                got = self._standard(got, user, name)
                if not _same(bound.setdefault(want.target, got), got):
                    reason = "`{}` would have to be both {} and {}"
                    return self._miss(nodes, user, reason, want.target, bound[want.target], got)
            else:
                yield from self._solve_call(goal, goals, bound, nodes, later)
                return
        if missing := next((root for root in self.pattern.search_order if root not in bound), None):
            yield from self._solve_root(missing, bound, nodes, later)
            return
        for call in self.facts.custom_calls_between(min(nodes), max(nodes)):
            if call not in nodes:
                reason = "the custom op {} comes between it and {}, and may overwrite its operands"
                return self._miss(nodes, min(nodes), reason, call, max(nodes))
        variables = {name: value for name, value in bound.items() if isinstance(name, str)}
        match = Match(self.pattern, nodes, variables, tuple(bound[root] for root in self.pattern.roots))
        for want, got, user, name in later:
            with faking(value_of(match.root)):
                value = self.pattern.evaluate(match.values(), want)
            if not self._equal(value, fx.map_arg(got, value_of), user, name):
                return self._miss(nodes, user, "its `{}` is {}, not {}", name, got, value)
        yield match

    def _solve_root(self, want: fx.Node, bound: dict, nodes: tuple, later: list) -> Iterator[Match]:
        """A further result is looked for downstream of a tensor that it shares with those found."""
        op = self.pattern.calls[want].op
        found = set(self.facts.by_op.get(op, ()))
        for part, distance in self.pattern.distances(want).items():
            shared = bound.get(part.target if part.op == "placeholder" else part)
            if isinstance(shared, fx.Node) and is_tensor(shared):
                found &= _downstream(shared, distance)
                break
        candidates = sorted(found - {bound.get(root) for root in self.pattern.roots})
        for node in candidates:
            yield from self._solve([(want, node, node, None)], dict(bound), nodes, later)
        if not candidates:
            position = self.pattern.roots.index(want)
            self._miss(nodes, nodes[0], "no other {} could be the pattern's result {}", op, position)

    def _solve_call(self, goal: Goal, goals: list, bound: dict, nodes: tuple, later: list) -> Iterator[Match]:
        want, got, user, name = goal
        call, facts = self.pattern.calls[want], self.facts
        if whole := self._tuple_behind(got):
            nodes, got = (*nodes, *got), whole
        if facts.op(got) != call.op:
            return self._miss(nodes, user, "its `{}` is {}, not the result of {}", name, got, call.op)
        info = facts.info[got]
        nodes = (*nodes, got)
        if want in self.pattern.roots:
            taken = got in [bound.get(root) for root in self.pattern.roots if root is not want]
            if taken or (want in bound and bound[want] is not got):
                return self._miss(nodes, got, "each of the pattern's results must be one node of its own")
            if RETIRED in got.meta:
                return self._miss(nodes, got, "it can no longer be replaced")
            bound = {**bound, want: got}
        if info.kind in (Kind.EFFECT, Kind.OPAQUE):
            return self._miss(nodes, got, "it {}", info.kind.value)
        if info.region is not facts.info[nodes[0]].region:
            between = "a write, an opaque call, or a change of grad or autocast mode"
            reason = "{} comes between it and {}: " + between
            return self._miss(nodes, got, reason, facts.info[nodes[0]].region.opener, nodes[0])
        if call.rank and any(each.dim() != call.rank for each in tensors_given(got)):
            return self._miss(nodes, got, "the pattern's op is for tensors of {} dims", call.rank)
        pairs = [(a, b) for a in self.pattern.forms[want] for b in facts.forms(got) if a.keys() == b.keys()]
        for wanted, found in pairs:
            more = [(wanted[key], found[key], got, key) for key in wanted]
            yield from self._solve(goals + more, dict(bound), nodes, later)
        if not pairs:
            self._miss(nodes, got, "it calls {} with other arguments than the pattern's", call.op)

    def _tuple_behind(self, arg: Any) -> fx.Node | None:
        """The node `parts`, if `arg` is `[parts[0], parts[1], ...]` in full."""
        if not isinstance(arg, list | tuple) or not arg or any(self.facts.op(x) != "getitem" for x in arg):
            return None
        whole = arg[0].args[0]
        complete = isinstance(value_of(whole), list | tuple) and len(value_of(whole)) == len(arg)
        return whole if complete and all(item.args == (whole, i) for i, item in enumerate(arg)) else None

    def _standard(self, arg: Any, user: fx.Node, name: Any) -> Any:
        """An argument as rules see it: sequences are lists, except in an index, and dims count from 0."""
        op = self.facts.op(user)
        if isinstance(arg, list | tuple) and op != "getitem":
            return [self._standard(item, user, name) for item in arg]
        if name in _DIMS and type(arg) is int and arg < 0 and "::" not in op and op != "tile":
            ranks = [each.dim() for each in tensors_given(user)]
            # Where operands broadcast, or one is cat's one-dimensional empty tensor, the first may mislead.
            if ranks and ranks[0] == max(ranks):
                return arg + max(ranks[0] + (op in _ADDS_A_DIM), 1)
        return arg

    def _equal(self, want: Any, got: Any, user: fx.Node, name: Any) -> bool:
        want, got = self._standard(want, user, name), self._standard(got, user, name)
        if {type(want), type(got)} == {int, float} and want == got:
            # `x * 2` is `x * 2.0` only if x is a float.
            floats = any(each.is_floating_point() for each in tensors_given(user))
            return (floats or name == "alpha") and _same(float(want), float(got))
        return _same(want, got)

    def _miss(self, nodes: tuple, node: fx.Node, reason: str, *parts: Any) -> None:
        if self.on_miss:
            self.on_miss(len(nodes), node, reason.format(*map(_show, parts)))


def _downstream(node: fx.Node, calls: int) -> set[fx.Node]:
    """Picking a tuple apart may take a step that the pattern lacks."""
    found = {node}
    for _ in range(calls):
        found |= {user for each in found for user in each.users}
        found |= {user for each in found if each.target is operator.getitem for user in each.users}
    return found


def known_equal(a: Any, b: Any) -> bool:
    """Of two lists of sizes, with no guard."""
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def _items(arg: Any) -> list | None:
    if isinstance(arg, slice):
        return [slice, arg.start, arg.stop, arg.step]
    return list(arg) if isinstance(arg, list | tuple) else None


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    left, right = _items(a), _items(b)
    if left is not None and right is not None:
        return len(left) == len(right) and all(map(_same, left, right))
    if left is not None or right is not None:
        return False
    a, b = value_of(a), value_of(b)
    if type(a) is type(b) is float:
        return (a == b and math.copysign(1, a) == math.copysign(1, b)) or (a != a and b != b)
    if isinstance(a, SCALARS) and isinstance(b, SCALARS):
        return kind_of(a) == kind_of(b) and statically_known_true(a == b)
    return type(a) is type(b) and not isinstance(a, Tensor) and a == b


def _show(arg: Any) -> str:
    if isinstance(arg, fx.Node) and isinstance(value_of(arg), SCALARS):
        return "a number that changes between calls"
    return str(arg)
