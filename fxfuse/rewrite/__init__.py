"""Algebraic rewriting of Dynamo's graph, before AOTAutograd. docs/rules.md is the user's side of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from fxfuse.collection import without_collection
from fxfuse.options import Options, check_choice
from fxfuse.rewrite.definitions import CLASSES, Pass, Rule
from fxfuse.rewrite.engine import Engine
from fxfuse.rewrite.facts import Region
from fxfuse.target import Target


@without_collection()
def rewrite(
    gm: fx.GraphModule, options: Options, target: Target | None, *, inputs: Sequence[Any] | None = None
) -> list[str]:
    """Edit `gm` in place, and return the name of each rule or pass that fired, once for each firing.

    Call it in the grad and autocast mode in which the graph starts, as Dynamo calls a backend.
    `inputs` are the backend's example inputs, which the `verify` option needs.

    The edited graph holds all that the rules did, so a cache keyed on it needs to know nothing of them.
    """
    engine = Engine(steps_for(options), options, target)
    engine.run(gm, Region.current(), inputs if options.verify else None)
    return engine.fired


def steps_for(options: Options) -> list[Rule | Pass]:
    """The rules and passes that these options turn on."""
    from fxfuse.rules import BUILTIN  # they are written with this package

    steps = list({id(step): step for step in (*map(as_step, options.rules), *BUILTIN)}.values())
    for name in options.disable:
        check_choice("rule to disable:", name, [step.name for step in steps])
    return [
        step
        for step in steps
        if step.name not in options.disable and (options.fast or step.numerics != "relaxed")
    ]


def as_step(step: Any) -> Rule | Pass:
    if isinstance(step, type) and issubclass(step, Pass):
        step = step()
    if not isinstance(step, Rule | Pass):
        raise ValueError(f"option 'rules' takes functions decorated with @rule, and passes, not {step!r}")
    check_choice(f"numerics of {step.name!r}:", step.numerics, CLASSES)
    return step
