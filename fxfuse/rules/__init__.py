"""The built-in rules and passes. They use the interface that docs/rules.md describes."""

from fxfuse.rewrite.definitions import Pass, Rule
from fxfuse.rules import cleanup, concatenation, einsum, matmul, passes, strength

BUILTIN: list[Rule | Pass] = [
    *passes.PASSES,
    *cleanup.RULES,
    *concatenation.RULES,
    *einsum.RULES,
    *matmul.RULES,
    *strength.RULES,
]
