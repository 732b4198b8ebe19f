"""`why`: where a rule fires in a function, or how near it comes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import fx

from fxfuse.backends.triton.gpu import H100
from fxfuse.compiler import Compiler
from fxfuse.frontend.capture import capture
from fxfuse.frontend.rewrite.definitions import Pass, Rule
from fxfuse.frontend.rewrite.engine import MATCHED, Attempt, Engine
from fxfuse.frontend.rewrite.facts import Region
from fxfuse.frontend.rules import BUILTIN, as_step, steps_for, why_off
from fxfuse.lower.origins import user_line
from fxfuse.options import Options, check_choice
from fxfuse.tools.explain.rehearsal import rehearsal
from fxfuse.tools.explain.report import first_few

SHOWN = 5  # lines of each kind; a model repeats the same few


@dataclass(frozen=True)
class Why:
    name: str
    fired: list[str]  # the user's line at each firing
    misses: list[str]  # the nearest ones, each with what stopped it

    def __repr__(self) -> str:
        times = "once" if len(self.fired) == 1 else f"{len(self.fired)} times"
        lines = [f"{self.name} fired {times}" if self.fired else f"{self.name} did not fire"]
        lines += first_few([f"at {place}" for place in self.fired], SHOWN) + first_few(self.misses, SHOWN)
        return "\n  ".join(lines)


def why(
    rule: Rule | Pass | str,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | Options | None = None,
) -> Why:
    """Try a rule, a pass or a built-in one's name on `fn(*args, **kwargs)`, in the current grad mode.

    Like `explain`, it plans for a GPU, runs `fn` once in eager, and then undoes whatever that changed.
    """
    chosen = Options.parse(options)
    if isinstance(rule, str):
        named = {step.name: step for step in (*BUILTIN, *map(as_step, chosen.rules))}
        check_choice("rule", rule, named)
        rule = named[rule]
    step = as_step(rule)
    if step not in (*chosen.rules, *BUILTIN):
        chosen = replace(chosen, rules=(step, *(each for each in chosen.rules if each is not rule)))
    steps = steps_for(chosen)
    if cause := why_off(step, chosen):
        return Why(step.name, [], [cause])
    attempts: list[Attempt] = []
    others: list[str] = []

    def study(compiler: Compiler, gm: fx.GraphModule, inputs: Sequence[Any]) -> None:
        engine = Engine(steps, chosen, compiler.backend, watched=step)
        engine.run(gm, Region.current())
        attempts.extend(engine.attempts)
        if late := compiler.backward_engine(gm, watched=step):
            capture(gm, inputs, compiler.backend, chosen, _build_nothing, planning=True, backward_engine=late)
            attempts.extend(late.attempts)
            others.extend(late.fired)
        others.extend(engine.fired)

    with rehearsal(fn, args, kwargs, study, H100, chosen) as call:
        graphs = call()
    fired = [_place(each.node) for each in attempts if each.reason is None]
    misses = _nearest(attempts)
    if not attempts and isinstance(step, Rule):
        ops = " or ".join(dict.fromkeys(pattern.op for pattern in step.patterns))
        misses = [f"its pattern ends in {ops}, which none of the function's {graphs} graphs has"]
        if any(pattern.has_backward_op for pattern in step.patterns):
            misses.append("a function has a backward only if gradients are on, and a result requires one")
    if graphs > 1 and not fired:
        misses.append(f"graph breaks cut the function into {graphs} graphs, and a match can't span them")
    if others and not fired:
        misses.append(f"other rewrites: {', '.join(dict.fromkeys(others))}")
    return Why(step.name, fired, misses)


def _build_nothing(*graph: Any) -> Callable[..., Any]:
    return lambda args: None


def _nearest(attempts: list[Attempt]) -> list[str]:
    """The misses that got furthest. Once a rule has fired, only whole matches are of interest."""
    done = {each.node for each in attempts if each.reason is None}
    missed = [each for each in attempts if each.reason and each.node not in done]
    best = MATCHED if done else max((each.progress for each in missed), default=0)
    verb = "matched" if best == MATCHED else "nearest miss"
    first: dict[Any, str] = {}  # commuted operands and later rounds give further reasons for one node
    for each in missed:
        if each.progress == best:
            first.setdefault(each.node, f"{verb} at {_place(each.node)}\n    but {each.reason}")
    return list(first.values())


def _place(node: fx.Node | None) -> str:
    return "the whole graph" if node is None else f"{user_line(node.stack_trace or '')}  (node {node})"
