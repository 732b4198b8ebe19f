"""The built-in rules and passes. They use the interface that docs/rules.md describes."""

from types import ModuleType
from typing import Any

from fxfuse.frontend.rewrite.definitions import CLASSES, Pass, Rule
from fxfuse.frontend.rules import (
    cleanup,
    concatenation,
    einsum,
    grouped,
    logits,
    matmul,
    padding,
    passes,
    slices,
    strength,
)
from fxfuse.options import Options, check_choice


def _rules_in(*files: ModuleType) -> list[Rule]:
    return [each for file in files for each in vars(file).values() if isinstance(each, Rule)]


# In the order in which they are tried. A matmul is padded last, once it is known to stay as it is.
BUILTIN: list[Rule | Pass] = [
    *passes.PASSES,
    *_rules_in(cleanup),
    slices.HoistSlices(),
    *_rules_in(concatenation, einsum, matmul, grouped, logits, strength, padding),
]


def steps_for(options: Options) -> list[Rule | Pass]:
    """The rules and passes that these options turn on."""
    steps = list({id(step): step for step in (*map(as_step, options.rules), *BUILTIN)}.values())
    for name in options.disable:
        check_choice("rule to disable:", name, [step.name for step in steps])
    enabled = [step for step in steps if step.name not in options.disable]
    return [step for step in enabled if options.fast or step.numerics != "relaxed"]


def as_step(step: Any) -> Rule | Pass:
    if isinstance(step, type) and issubclass(step, Pass):
        step = step()
    if not isinstance(step, Rule | Pass):
        raise ValueError(f"option 'rules' takes functions decorated with @rule, and passes, not {step!r}")
    check_choice(f"numerics of {step.name!r}:", step.numerics, CLASSES)
    return step
