"""Algebraic rewriting of Dynamo's graph, before AOTAutograd. docs/rules.md is the user's side of it."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from fxfuse.collection import without_collection
from fxfuse.frontend.rewrite.definitions import Pass, Rule
from fxfuse.frontend.rewrite.engine import Engine
from fxfuse.frontend.rewrite.facts import Region
from fxfuse.ir.backend import Backend
from fxfuse.options import Options


@without_collection()
def rewrite(
    gm: fx.GraphModule,
    steps: list[Rule | Pass],
    options: Options,
    backend: Backend,
    *,
    inputs: Sequence[Any] | None = None,
) -> list[str]:
    """Edit `gm` in place, and return the name of each rule or pass that fired, once for each firing.

    Call it in the grad and autocast mode in which the graph starts, as Dynamo calls a backend.
    `inputs` are the backend's example inputs, which the `verify` option needs.

    The edited graph holds all that the rules did, so a cache keyed on it needs to know nothing of them.
    """
    engine = Engine(steps, options, backend)
    engine.run(gm, Region.current(), inputs if options.verify else None)
    return engine.fired
