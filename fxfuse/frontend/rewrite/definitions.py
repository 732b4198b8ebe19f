"""`rule` and `Pass`: the two ways to define a rewrite."""

import inspect
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import fx

from fxfuse.frontend.rewrite.guards import Guard, Miss, describe, guards_of
from fxfuse.frontend.rewrite.pattern import Pattern
from fxfuse.options import check_choice

CLASSES = ("exact", "reorder", "relaxed")
Examples = Callable[[Callable[..., Any]], Iterable[Mapping[str, Any]]]


@dataclass(frozen=True, eq=False)
class Rule:
    """Patterns, and what to put in their place. Calling a rule calls its replacement."""

    name: str
    patterns: tuple[Pattern, ...] = field(repr=False)
    replacement: Callable[..., Any] = field(repr=False)
    guards: Mapping[str, list[Guard]] = field(repr=False)
    numerics: str
    priority: float
    exclusive: bool
    keep_gradient: bool
    examples: Examples | None = field(repr=False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.replacement(*args, **kwargs)

    def check_annotations(self, values: Mapping[str, Any]) -> None:
        for name, guards in self.guards.items():
            if name in values and not any(guard.admits(values[name]) for guard in guards):
                wanted = " | ".join(guard.name for guard in guards)
                raise Miss(f"{name} is {describe(values[name])}, which is not {wanted}")


def rule(
    *patterns: Callable[..., Any],
    numerics: str,
    name: str | None = None,
    priority: float = 0,
    exclusive: bool = False,
    keep_gradient: bool = False,
    examples: Examples | None = None,
) -> Callable[[Callable[..., Any]], Rule]:
    """Make the decorated function the replacement for any of `patterns`. See docs/rules.md.

    numerics: "exact" (the same bits), "reorder" (adds in another order) or "relaxed".
    priority: higher runs first. Built-in rules have 0, and yield to yours at 0.
    exclusive: fire only if nothing else uses the values inside the pattern.
    keep_gradient: take the value from the replacement, and the gradient from the pattern.
    examples: arguments for `check_rule`, where it can't guess them: `lambda t: [{"x": t(2, 3), "n": 4}]`.
        `t` also takes a `dtype`, and `values`: a function that makes whatever is tried valid, as `abs` might.
    """
    check_choice("value for 'numerics':", numerics, CLASSES)
    if not patterns or not all(map(callable, patterns)):
        raise TypeError("rule() takes a pattern, as in @rule(lambda x: x * 1, numerics='exact')")
    traced = tuple(Pattern(pattern) for pattern in patterns)

    def define(replacement: Callable[..., Any]) -> Rule:
        called = name or replacement.__name__
        signature = inspect.signature(replacement)
        for pattern in traced:
            try:
                signature.bind(**dict.fromkeys(pattern.variables))
            except TypeError as error:
                wanted = f"what its pattern binds ({', '.join(pattern.variables)})"
                raise TypeError(f"rule {called!r} must take {wanted}: {error}") from None
        hints = typing.get_type_hints(replacement, include_extras=True)
        guards = {each: guards_of(hint) for each, hint in hints.items() if each != "return"}
        return Rule(
            called, traced, replacement, guards, numerics, priority, exclusive, keep_gradient, examples
        )

    return define


class Pass:
    """A rewrite of the whole graph. Subclass it, and give `options={"rules": [MyPass()]}`.

    The graph is Dynamo's: `node.meta["example_value"]` is a fake tensor, and in-place ops are still there.
    """

    name: str  # the class's name unless set
    priority: float = 0  # higher runs first
    numerics: str = "reorder"  # as for rules: "relaxed" runs only under numerics="fast"

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            cls.name = cls.__name__

    def is_applicable(self, graph: fx.Graph) -> bool:
        return True

    def apply(self, graph: fx.Graph) -> bool:
        """Edit the graph in place, and return whether anything changed."""
        raise NotImplementedError(f"pass {self.name!r} has no apply(graph)")
