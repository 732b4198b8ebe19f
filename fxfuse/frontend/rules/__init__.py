"""The built-in rules and passes. They use the interface that docs/rules.md describes."""

from types import ModuleType
from typing import Any

from fxfuse.frontend.rewrite.definitions import CLASSES, Pass, Rule
from fxfuse.frontend.rules import (
    cleanup,
    concatenation,
    einsum,
    freezing,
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


FREEZING = _rules_in(freezing)  # the `freeze` option turns these on, whatever their class
# In the order in which they are tried. A matmul is padded last, once it is known to stay as it is.
BUILTIN: list[Rule | Pass] = [
    *passes.PASSES,
    *_rules_in(cleanup),
    slices.HoistSlices(),
    *_rules_in(concatenation, einsum, matmul, grouped, logits, strength, padding),
    *FREEZING,
]


def steps_for(options: Options) -> list[Rule | Pass]:
    """The rules and passes that these options turn on."""
    steps = list({id(step): step for step in (*map(as_step, options.rules), *BUILTIN)}.values())
    for name in options.disable:
        check_choice("rule to disable:", name, [step.name for step in steps])
    return [step for step in steps if not why_off(step, options)]


def why_off(step: Rule | Pass, options: Options) -> str | None:
    if step.name in options.disable:
        return "the option 'disable' names it"
    if step in FREEZING:
        return None if options.freeze else 'it runs only under options={"freeze": True}'
    if step.numerics == "relaxed" and not options.fast:
        return 'it is relaxed, so it runs only under options={"numerics": "fast"}'
    return None


def as_step(step: Any) -> Rule | Pass:
    if isinstance(step, type) and issubclass(step, Pass):
        step = step()
    if not isinstance(step, Rule | Pass):
        raise ValueError(f"option 'rules' takes functions decorated with @rule, and passes, not {step!r}")
    check_choice(f"numerics of {step.name!r}:", step.numerics, CLASSES)
    return step
