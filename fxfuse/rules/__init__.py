"""The built-in rules and passes. They use the interface that docs/rules.md describes."""

from fxfuse.rewrite.definitions import Pass, Rule
from fxfuse.rules import strength

BUILTIN: list[Rule | Pass] = [*strength.RULES]
