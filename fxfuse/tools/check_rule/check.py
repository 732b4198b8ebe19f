"""`check_rule`: hold a rule to its class, on inputs made for the purpose."""

import contextlib
import itertools
import warnings
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat.rewriting import faking, to_fake
from fxfuse.backends.choice import backend_for
from fxfuse.backends.triton.backend import TritonBackend
from fxfuse.backends.triton.interpreter.user_kernels import interpret
from fxfuse.frontend.nodes import tensors_in
from fxfuse.frontend.rewrite.canonicalize import has_tag
from fxfuse.frontend.rewrite.definitions import Pass, Rule
from fxfuse.frontend.rewrite.facts import Facts, Region
from fxfuse.frontend.rewrite.guards import Miss, NoGradient, describe
from fxfuse.frontend.rewrite.match import Matcher
from fxfuse.frontend.rewrite.ops import interpreting
from fxfuse.frontend.rewrite.patch import Patch
from fxfuse.frontend.rewrite.pattern import Pattern
from fxfuse.frontend.rewrite.record import Recorder
from fxfuse.frontend.rewrite.sides import Side, Values, copied, fault, has_gradient, map_values, run
from fxfuse.frontend.rewrite.site import Site
from fxfuse.frontend.rewrite.standard import regroups, standard_for
from fxfuse.frontend.rules import as_step
from fxfuse.ir.backend import NO_KERNELS, Backend
from fxfuse.numerics.accuracy import Fault
from fxfuse.options import Options
from fxfuse.tools.check_rule.cases import Cases, has_gradients
from fxfuse.tools.check_rule.like_cuda import LikeCuda
from fxfuse.tools.check_rule.programs import Program, check_programs
from fxfuse.tools.check_rule.verdict import Check, Counterexample

_SUMS = ("add", "sub", "addcmul", "addcdiv", "lerp")
_REGROUPS = (
    "It regroups a chain that eager rounds at each step. In half precision it may be less accurate than"
    " eager where terms cancel, and it may overflow where eager doesn't."
)


def check_rule(rule: Rule | Pass | type[Pass], programs: Iterable[Program] | None = None) -> Check:
    """Compare a rule's two sides, with gradients, on every dtype that it admits and on special values.

    With `programs`, which are pairs `(fn, args)`, compare those with and without a pass or a rule instead.
    """
    is_pass = isinstance(rule, Pass) or (isinstance(rule, type) and issubclass(rule, Pass))
    if not (is_pass or isinstance(rule, Rule)):
        raise TypeError(f"check_rule takes a function decorated with @rule, or a pass, not {rule!r}")
    if programs is not None:
        return check_programs(as_step(rule), programs)
    if not isinstance(rule, Rule):
        raise TypeError("a pass has no pattern to make inputs for: give check_rule programs=[(fn, args)]")
    check = Check(rule)
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), Region(True, ()).entered():
        for pattern in rule.patterns:
            check.counterexample = _PatternCheck(check, rule, pattern).run()
            if not check.ok:
                break
    return check


@dataclass(frozen=True)
class _Setting:
    """Where both sides of a rule are run."""

    device: str
    imitates_cuda: bool = False
    autocast: bool = False

    def __str__(self) -> str:
        place = "with CUDA's arithmetic" if self.imitates_cuda else f"on {self.device}"
        return place + " under autocast" * self.autocast

    def backend(self) -> Backend:
        if self.device == "cuda":
            device = torch.device("cuda", torch.cuda.current_device())
            return backend_for([device], Options())
        return TritonBackend(like_cuda=True) if self.imitates_cuda else NO_KERNELS

    def region(self) -> Region:
        return Region(True, ((self.device, torch.bfloat16),) if self.autocast else ())

    def running(self, side: Side, fast: bool) -> Side:
        """One side of a rule, as a function of real tensors."""
        region = self.region()
        site = Site(Facts(fx.Graph(), region), self.backend(), fast, costs=False)

        def here(values: Values) -> Any:
            arithmetic = LikeCuda() if self.imitates_cuda else contextlib.nullcontext()
            kernels = interpreting(interpret, tensors_in(list(values.values())))
            with region.entered(), site.entered(), arithmetic, kernels:
                return side(values)

        return here


class _PatternCheck:
    def __init__(self, check: Check, rule: Rule, pattern: Pattern) -> None:
        self.check, self.rule, self.pattern = check, rule, pattern
        self.obstacle = "no arguments were found that its pattern accepts; give it `examples=`"
        self.fires = self.launches = False
        # A compiled backward is never differentiated.
        self.grads: bool | None = False if rule.keep_gradient or pattern.has_backward_op else None
        self._differentiable: dict[str, bool] = {}  # by variable
        sums = any(call.op in _SUMS or not has_tag(call.op, "pointwise") for call in pattern.calls.values())
        self.numerics = "exact" if self.rule.numerics == "reorder" and not sums else self.rule.numerics
        self.standard = standard_for(self.numerics, pattern)
        self.fast = self.numerics == "relaxed"
        # Which argument autocast gets in bfloat16 already: none, or each in turn.
        self._uncast = itertools.cycle([*pattern.variables, None, None])
        self._made: dict[_Setting, tuple[Side, Side]] = {}
        if self.numerics == "reorder" and regroups(pattern) and _REGROUPS not in check.notes:
            check.notes.append(_REGROUPS)

    def run(self) -> Counterexample | None:
        gpu = torch.cuda.is_available()
        found = self._run_in([_Setting("cuda")]) if gpu else None
        if not found and not self.launches:  # a kernel that ran on the GPU needn't be interpreted too
            imitation = [] if gpu or self.fast else [_Setting("cpu", imitates_cuda=True)]
            found = self._run_in([_Setting("cpu"), *imitation])
        return found or (None if self.fires else Counterexample({}, f"it never fired: {self.obstacle}"))

    def _run_in(self, settings: list[_Setting]) -> Counterexample | None:
        """The settings share a device."""
        cases = Cases(self.rule, self.pattern, settings[0].device)
        layouts = cases.layouts(lambda values: any(self._admits(values, each) for each in settings))
        for layout, dtype, fills in cases.variations(layouts) if layouts else ():
            for how in fills:
                values = cases.fill(layout, dtype, how)
                trials = [trial for trial in self._trials(values, settings) if self._admits(*trial)]
                if not trials:
                    continue
                for given, setting in trials:
                    self.fires = self.fires or self._fires(given, setting)
                    problem = self._problem(given, setting, has_gradients(how))
                    if problem and self._fires(given, setting):
                        return Counterexample(given, problem)
                self.check.cases += 1
                dtypes = [each.dtype for each in tensors_in(list(values.values()))]
                if dtype in dtypes and dtype not in self.check.dtypes:
                    self.check.dtypes.append(dtype)
        return None

    def _trials(
        self, values: dict[str, Any], settings: list[_Setting]
    ) -> list[tuple[dict[str, Any], _Setting]]:
        """The values in each setting. Those in bfloat16 are also given to autocast, most as float32."""
        settings = [each for each in settings if not (each.imitates_cuda and self.launches)]
        trials = [(values, each) for each in settings]
        if self.numerics == "reorder" and any(map(_is_bfloat16, tensors_in(list(values.values())))):
            wide = map_values(values, lambda x: x.float() if _is_bfloat16(x) else x)
            if kept := next(self._uncast):
                wide[kept] = values[kept]
            trials += [(wide, replace(each, autocast=True)) for each in settings]
        return trials

    def _sides(self, setting: _Setting) -> tuple[Side, Side]:
        if setting not in self._made:
            pattern, replacement = self.pattern.evaluate, lambda values: self.rule.replacement(**values)
            self._made[setting] = setting.running(pattern, self.fast), setting.running(replacement, self.fast)
        return self._made[setting]

    def _admits(self, values: Values, setting: _Setting) -> bool:
        """A quick form of `_fires`."""
        pattern, replacement = self._sides(setting)
        try:
            self.rule.check_annotations(values)
            want = run(pattern, copied(values))
        except Exception:
            return False
        try:
            got = run(replacement, copied(values))
        except Miss as miss:
            self.obstacle = str(miss)
            return False
        except Exception:
            return self._fires(values, setting)
        if describe(got) == describe(want):
            return True
        self.obstacle = f"the replacement gives {describe(got)} where the pattern gives {describe(want)}"
        return False

    def _fires(self, values: Values, setting: _Setting) -> bool:
        try:
            self.launches |= _patch(self.rule, self.pattern, values, setting, grads=()).launches
        except Exception as error:
            self.obstacle = str(error) if isinstance(error, Miss) else f"it raised {error!r}"
            return False
        return True

    def _with_gradients(self, values: Values, setting: _Setting) -> list[str]:
        """The variables whose gradients the replacement must keep."""
        names = [name for name in values if any(x.is_floating_point() for x in tensors_in(values[name]))]
        if self.grads is False or not names:
            return []
        for name in set(names) - self._differentiable.keys():
            self._differentiable[name] = has_gradient(self._sides(setting)[0], values, name)
        names = [name for name in names if self._differentiable[name]]
        if self.grads is None:
            self.grads = True
            try:
                _patch(self.rule, self.pattern, values, setting, names)
            except NoGradient as miss:
                self.grads = False
                self.check.notes.append(f"It will not fire in training: {str(miss).partition(', and ')[2]}.")
            except Miss:
                pass
        return names if self.grads else []

    def _problem(self, values: Values, setting: _Setting, grads: bool) -> str | None:
        # The imitation of a single op has that op's bits, and not those of its gradient.
        comparable = not (setting.imitates_cuda and self.numerics == "exact")
        names = self._with_gradients(values, setting) if grads and comparable else []
        try:
            found = fault(self.standard, *self._sides(setting), values, names)
        except Exception as error:
            return f"{setting}, it raised {error!r}, for {_arguments(values, None)}"
        strict = " (it has no sum to reorder, so it must be exact)" * (self.numerics != self.rule.numerics)
        return f"{setting}, {found}, for {_arguments(values, found)}{strict}" if found else None


def _is_bfloat16(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype is torch.bfloat16


def _patch(rule: Rule, pattern: Pattern, values: Values, setting: _Setting, grads: Collection[str]) -> Patch:
    """Try the rule, as the engine would, on a graph of just its pattern. Raises what stops it."""
    graph, reals = fx.Graph(), [(name, x) for name in values for x in tensors_in(values[name])]
    fakes = to_fake([x.detach().requires_grad_(name in grads and x.is_floating_point()) for name, x in reals])
    inputs = [graph.placeholder(f"input{position}") for position in range(len(fakes))]
    for node, fake in zip(inputs, fakes):
        node.meta["example_value"] = fake
    region, remaining = setting.region(), iter(fakes)
    with region.entered(), faking(fakes[0]), Recorder(graph, inputs) as recorder:
        # The copies let a pattern work in place.
        given = map_values(values, lambda x: next(remaining).clone() if isinstance(x, Tensor) else x)
        result = pattern.evaluate(given)
    if not pattern.is_tuple and not isinstance(result, Tensor):
        raise Miss("the pattern's result is not one tensor: unpack it, and return a tuple")
    roots = list(map(recorder.node_of, tensors_in(result)))
    graph.output(roots if pattern.is_tuple else None)  # or an unused item of a tuple would be dropped
    facts, backend = Facts(graph, region), setting.backend()
    identities = lambda bound: [id(x) for name in given for x in tensors_in(bound[name])]
    for match in Matcher(pattern, facts).at(roots[pattern.roots.index(pattern.root)]):
        if identities(match.values()) == identities(given):  # and not with its operands commuted
            rule.check_annotations(match.values())
            with Site(facts, backend, rule.numerics == "relaxed", match, costs=False).entered():
                (patch := Patch(rule, match, facts, backend)).build()
            return patch
    raise Miss("its pattern does not match the ops that it runs")


def _arguments(values: Values, found: Fault | None) -> str:
    """The arguments, with just the offending element of those that line up with the result."""

    def show(value: Any) -> str:
        if found and isinstance(value, Tensor) and value.shape == found.want.shape:
            return f"{value[found.place].item()!r} in {describe(value)}"
        return describe(value)

    return ", ".join(f"{name} = {show(value)}" for name, value in values.items())
