"""Holds a pass or a rule to its class on whole programs: each graph is run with and without its rewrites."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from fxfuse.frontend.capture.restore import restore_ops
from fxfuse.frontend.nodes import tensors_in
from fxfuse.frontend.rewrite import rewrite
from fxfuse.frontend.rewrite.definitions import Pass, Rule
from fxfuse.frontend.rewrite.facts import Region
from fxfuse.frontend.rewrite.guards import describe
from fxfuse.frontend.rewrite.sides import Side, Values, copied, fault, map_values, run
from fxfuse.frontend.rewrite.standard import Standard
from fxfuse.ir.backend import NO_KERNELS
from fxfuse.options import Options
from fxfuse.tools.check_rule.verdict import Check, Counterexample
from fxfuse.tools.isolation import preserved, private_compile

Program = tuple[Callable[..., Any], Sequence[Any]]  # a function or a module, and its arguments


def check_programs(step: Rule | Pass, programs: Iterable[Program]) -> Check:
    check = Check(step)
    for number, program in enumerate(programs):
        if not (isinstance(program, tuple | list) and len(program) == 2):
            raise TypeError(f"a program is a pair (fn, args), not {program!r}")
        before = check.cases
        _run_program(check, *program)
        if found := check.counterexample:
            check.counterexample = Counterexample(found.inputs, f"in program {number}, {found.problem}")
            return check
        if check.cases == before:
            check.notes.append(f"It did not fire in program {number}.")
    if not check.cases:
        check.counterexample = Counterexample({}, "it never fired: `why` tells what stops it")
    return check


def _run_program(check: Check, fn: Callable[..., Any], args: Sequence[Any]) -> None:
    step = check.rule
    options = Options(rules=(step,), numerics="fast" if step.numerics == "relaxed" else "eager")

    def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        restore_ops(gm)
        original, region = fx.GraphModule(gm, copy.deepcopy(gm.graph)), Region.current()
        names = [node.name for node in gm.graph.find_nodes(op="placeholder")]
        try:
            fired = bool(rewrite(gm, [step], options, NO_KERNELS))
        except RuntimeError as error:
            fired, check.counterexample = False, Counterexample({}, str(error))

        def checked(*given: Any) -> Any:
            snapshot.add(tensors_in(given))
            if fired and check.ok:
                _compare(check, _side(original, region), _side(gm, region), dict(zip(names, given)), region)
            return original(*given)

        return checked

    with preserved(fn, args) as (own, _, snapshot), private_compile(fn, backend=backend) as compiled:
        compiled.function(*own)


def _side(gm: fx.GraphModule, region: Region) -> Side:
    """Gives the graph's results, and then its arguments as it leaves them."""

    def side(values: Values) -> list[Tensor]:
        given = list(map_values(values, lambda x: x.clone() if isinstance(x, Tensor) else x).values())
        with region.entered():
            return tensors_in([gm(*given), [x.detach() for x in tensors_in(given)]])

    return side


def _compare(check: Check, before: Side, after: Side, values: Values, region: Region) -> None:
    grads = [name for name, x in values.items() if region.grad and isinstance(x, Tensor) and x.requires_grad]
    try:
        want, got = (describe(run(side, copied(values))) for side in (before, after))
        mismatch = want != got and f"its results and arguments are {got}, where eager has {want}"
        standard = Standard(check.rule.numerics, whole_program=True)
        problem = mismatch or fault(standard, before, after, values, grads)
    except Exception as error:
        problem = f"it raised {error!r}"
    if problem:
        check.counterexample = Counterexample(dict(values), str(problem))
    check.cases += 1
    dtypes = (x.dtype for x in tensors_in(list(values.values())))
    check.dtypes = list(dict.fromkeys([*check.dtypes, *dtypes]))
