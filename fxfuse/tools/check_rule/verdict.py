"""What `check_rule` returns."""

from dataclasses import dataclass, field
from typing import Any

import torch

from fxfuse.frontend.rewrite.definitions import Pass, Rule


@dataclass(frozen=True)
class Counterexample:
    inputs: dict[str, Any]  # the rule's arguments; empty if none could be found on which it fires
    problem: str

    def __str__(self) -> str:
        return self.problem


@dataclass
class Check:
    rule: Rule | Pass
    cases: int = 0
    dtypes: list[torch.dtype] = field(default_factory=list)
    counterexample: Counterexample | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return self.counterexample is None

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        names = ", ".join(str(dtype).removeprefix("torch.") for dtype in self.dtypes)
        verdict = f"ok on {self.cases} cases ({names})" if self.ok else f"NOT ok: {self.counterexample}"
        return "\n".join([f"{self.rule.name} ({self.rule.numerics}): {verdict}", *self.notes])
