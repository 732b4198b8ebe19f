"""`check_rule`: hold a rule to its class, on inputs made for the purpose."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat.rewriting import faking, to_fake
from fxfuse.rewrite.agreement import Fault, Values, copied, fault, map_values, run
from fxfuse.rewrite.cases import Cases
from fxfuse.rewrite.definitions import Rule
from fxfuse.rewrite.facts import Facts, Region, tensors_in
from fxfuse.rewrite.guards import Miss, NoGradient, describe
from fxfuse.rewrite.like_cuda import LikeCuda
from fxfuse.rewrite.match import Matcher
from fxfuse.rewrite.patch import Patch
from fxfuse.rewrite.pattern import Pattern
from fxfuse.rewrite.record import Recorder
from fxfuse.rewrite.site import Site
from fxfuse.rewrite.spelling import has_tag

_SUMS = ("add", "sub", "addcmul", "addcdiv", "lerp")


@dataclass(frozen=True)
class Counterexample:
    inputs: dict[str, Any]  # the rule's arguments; empty if none could be found on which it fires
    problem: str

    def __str__(self) -> str:
        return self.problem


@dataclass
class Check:
    rule: Rule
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


def check_rule(rule: Rule) -> Check:
    """Compare a rule's two sides, with gradients, on every dtype that it admits and on special values."""
    if not isinstance(rule, Rule):
        raise TypeError(f"check_rule takes a function decorated with @rule, not {rule!r}")
    check = Check(rule)
    with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), Region(True, ()).entered():
        for pattern in rule.patterns:
            check.counterexample = _PatternCheck(check, pattern).run()
            if not check.ok:
                break
    return check


class _PatternCheck:
    def __init__(self, check: Check, pattern: Pattern) -> None:
        self.check, self.rule, self.pattern = check, check.rule, pattern
        self.obstacle = "no arguments were found that its pattern accepts; give it `examples=`"
        self.fires = self.launches = False
        self.grads: bool | None = False if self.rule.keep_gradient else None
        sums = any(call.op in _SUMS or not has_tag(call.op, "pointwise") for call in pattern.calls.values())
        self.numerics = "exact" if self.rule.numerics == "reorder" and not sums else self.rule.numerics

    def run(self) -> Counterexample | None:
        gpu = torch.cuda.is_available()
        found = self._run_on("cuda") if gpu else None
        if not found and not self.launches:  # a kernel that ran on the GPU needn't be interpreted too
            found = self._run_on("cpu", imitate=not gpu and self.numerics == "exact")
        return found or (None if self.fires else Counterexample({}, f"it never fired: {self.obstacle}"))

    def _run_on(self, device: str, imitate: bool = False) -> Counterexample | None:
        cases = Cases(self.rule, self.pattern, device)
        layouts = cases.layouts(self._admits)
        for layout, dtype, fills in cases.variations(layouts) if layouts else ():
            for how in fills:
                values = cases.fill(layout, dtype, how)
                if not self._admits(values):
                    break
                self.fires = self.fires or self._fires(values)
                problem = self._problem(values, f"on {device}", grads=how != "extreme")
                if imitate and not problem and not self.launches:
                    with LikeCuda():
                        problem = self._problem(values, "with CUDA's arithmetic", grads=False)
                if problem and self._fires(values):
                    return Counterexample(values, problem)
                self.check.cases += 1
                dtypes = [each.dtype for each in tensors_in(list(values.values()))]
                if dtype in dtypes and dtype not in self.check.dtypes:
                    self.check.dtypes.append(dtype)
        return None

    def _replacement(self, values: Values) -> Tensor:
        return self.rule.replacement(**values)

    def _admits(self, values: Values) -> bool:
        """A quick form of `_fires`."""
        try:
            self.rule.check_annotations(values)
            want = run(self.pattern.evaluate, copied(values))
        except Exception:
            return False
        try:
            got = run(self._replacement, copied(values))
        except Miss as miss:
            self.obstacle = str(miss)
            return False
        except Exception:
            return self._fires(values)
        if isinstance(want, Tensor) and describe(got) == describe(want):
            return True
        self.obstacle = f"the replacement gives {describe(got)} where the pattern gives {describe(want)}"
        return False

    def _fires(self, values: Values) -> bool:
        try:
            self.launches |= _patch(self.rule, self.pattern, values, grad=False).launches
        except Exception as error:
            self.obstacle = str(error) if isinstance(error, Miss) else f"it raised {error!r}"
            return False
        return True

    def _has_gradient(self, values: Values) -> bool:
        if self.grads is None:
            self.grads = True
            try:
                _patch(self.rule, self.pattern, values, grad=True)
            except NoGradient as miss:
                self.grads = False
                self.check.notes.append(f"It will not fire in training: {str(miss).partition(', and ')[2]}.")
            except Miss:
                pass
        return self.grads

    def _problem(self, values: Values, place: str, grads: bool) -> str | None:
        floats = any(each.is_floating_point() for each in tensors_in(list(values.values())))
        grads = grads and floats and self._has_gradient(values)
        try:
            found = fault(self.numerics, self.pattern.evaluate, self._replacement, values, grads)
        except Exception as error:
            return f"{place}, it raised {error!r}, for {_arguments(values, None)}"
        strict = " (it has no sum to reorder, so it must be exact)" * (self.numerics != self.rule.numerics)
        return f"{place}, {found}, for {_arguments(values, found)}{strict}" if found else None


def _patch(rule: Rule, pattern: Pattern, values: Values, grad: bool) -> Patch:
    """Try the rule, as the engine would, on a graph of just its pattern. Raises what stops it."""
    graph, reals = fx.Graph(), tensors_in(list(values.values()))
    fakes = to_fake([x.detach().requires_grad_(grad and x.is_floating_point()) for x in reals])
    inputs = [graph.placeholder(f"input{position}") for position in range(len(fakes))]
    for node, fake in zip(inputs, fakes):
        node.meta["example_value"] = fake
    recorder, remaining = Recorder(graph, inputs), iter(fakes)
    with faking(fakes[0]), recorder:
        # The copies let a pattern work in place.
        given = map_values(values, lambda x: next(remaining).clone() if isinstance(x, Tensor) else x)
        result = pattern.evaluate(given)
    root = recorder.node_of(result)
    graph.output(None)
    facts = Facts(graph, Region.current())
    identities = lambda bound: [id(x) for name in given for x in tensors_in(bound[name])]
    for match in Matcher(pattern, facts).at(root):
        if identities(match.values()) == identities(given):  # and not with its operands commuted
            rule.check_annotations(match.values())
            with Site(facts, None, rule.numerics == "relaxed", match, costs=False).entered():
                (patch := Patch(rule, match, facts)).build()
            return patch
    raise Miss("its pattern does not match the ops that it runs")


def _arguments(values: Values, found: Fault | None) -> str:
    """The arguments, with just the offending element of those that line up with the result."""

    def show(value: Any) -> str:
        if found and isinstance(value, Tensor) and value.shape == found.want.shape:
            return f"{value[found.index].item()!r} in {describe(value)}"
        return describe(value)

    return ", ".join(f"{name} = {show(value)}" for name, value in values.items())
