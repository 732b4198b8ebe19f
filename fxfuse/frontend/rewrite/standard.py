"""How close to eager a replacement must stay, by its rule's class and the ops of its pattern."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fxfuse._compat.rewriting import overloads
from fxfuse.frontend.rewrite.pattern import Pattern

# Besides the views, these only move elements.
_COPIES = ("cat", "stack", "getitem", "clone", "flip", "roll", "repeat", "gather", "index_select")


@dataclass(frozen=True)
class Standard:
    numerics: str
    # Sums may change their order only at the precision of eager's accumulators, float32 at the least.
    # Otherwise the allowance is one rounding of each input, which is far more in half precision.
    strict: bool = False
    # The pattern rounds a value between its ops, and the replacement must do so too.
    rounds_inside: bool = False
    # A model has gradients that are zero but for rounding, as a bias's before a batch norm is.
    whole_program: bool = False

    def for_gradients(self) -> Standard:
        """Another formula's gradient rounds in other places, so even an exact rule's needn't be exact."""
        return replace(self, numerics=self.numerics.replace("exact", "reorder"), rounds_inside=False)


def standard_for(numerics: str, pattern: Pattern) -> Standard:
    if numerics != "reorder" or regroups(pattern):
        return Standard(numerics)
    return Standard(numerics, strict=True, rounds_inside=len(_computing_ops(pattern)) > 1)


def regroups(pattern: Pattern) -> bool:
    """Whether it is a chain of one op, as `(a @ b) @ c` is: any other order rounds other intermediates."""
    ops = ["add" if op == "sub" else op for op in _computing_ops(pattern)]
    return len(ops) > 1 and len(set(ops)) == 1


def _computing_ops(pattern: Pattern) -> list[str]:
    """Those of the result that has the most."""
    behind = (
        [pattern.calls[x].op for x in pattern.distances(root) if x in pattern.calls] for root in pattern.roots
    )
    return max(([op for op in ops if op not in _COPIES and not _is_view(op)] for ops in behind), key=len)


def _is_view(op: str) -> bool:
    results = (result for schema, _ in overloads(op) for result in schema.returns)
    return op != "to" and any(result.alias_info for result in results)
