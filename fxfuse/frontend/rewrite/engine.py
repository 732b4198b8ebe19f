"""Running rules and passes over one graph, by priority, to a fixed point."""

import itertools
import logging
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from fxfuse._compat.rewriting import checkpoints, is_real
from fxfuse.errors import RuleWarning
from fxfuse.frontend.nodes import value_of
from fxfuse.frontend.rewrite.definitions import Pass, Rule
from fxfuse.frontend.rewrite.facts import Facts, Region
from fxfuse.frontend.rewrite.guards import Miss
from fxfuse.frontend.rewrite.match import Match, Matcher
from fxfuse.frontend.rewrite.passes import BuiltinPass, run_pass, snapshot
from fxfuse.frontend.rewrite.patch import Patch
from fxfuse.frontend.rewrite.rejections import first_error
from fxfuse.frontend.rewrite.site import Site
from fxfuse.frontend.rewrite.verify import RewriteVerifier
from fxfuse.ir.backend import Backend
from fxfuse.options import Options

log = logging.getLogger(__name__)

# Rewrites that may descend from one node before its rules count as runaway. The built-in rules need under 10.
MAX_DESCENDANTS = 100
MATCHED = 1_000_000  # the progress of an attempt whose whole pattern matched


@dataclass(frozen=True)
class Attempt:
    """One try of a rule at a node. `reason` is None if it fired."""

    node: fx.Node | None
    progress: int
    reason: str | None


@dataclass
class _Family:
    """The firings that descend from one node of the original graph."""

    size: int = 0
    stopped: bool = False


@dataclass(frozen=True)
class _Descent:
    """The firings that led to a node, as rules' names and arguments. A repeat among them is a circle."""

    family: _Family = field(default_factory=_Family)
    firings: tuple[tuple[str, str], ...] = ()


class Engine:
    def __init__(
        self,
        steps: Sequence[Rule | Pass],
        options: Options,
        backend: Backend,
        watched: Rule | Pass | None = None,
    ) -> None:
        # A level runs only once those above it have settled. At equal priority, the user's go first.
        rank = lambda step: (-step.priority, step not in options.rules and type(step) not in options.rules)
        self.levels = [list(level) for _, level in itertools.groupby(sorted(steps, key=rank), rank)]
        self.options, self.backend = options, backend
        self.fired: list[str] = []
        self.watched = watched  # `why` wants this one's attempts
        self.attempts: list[Attempt] = []
        self._refused: set[tuple] = set()
        self._warned: set[str] = set()
        self._descents: dict[fx.Node, _Descent] = {}
        self._makers: dict[fx.Node, tuple[Rule, int, str]] = {}

    def run(self, gm: fx.GraphModule, region: Region, inputs: Sequence[Any] | None = None) -> None:
        site = Site(Facts(gm.graph, region), self.backend, self.options.fast)
        if cause := site.facts.untracked:
            self._note(self.watched, Attempt(cause, MATCHED, f"no graph that calls {cause} is rewritten"))
            return
        verifier = RewriteVerifier(gm, inputs) if inputs is not None and all(map(is_real, inputs)) else None
        start = len(self.fired)
        self._settle(site, verifier)
        if len(self.fired) > start:
            gm.recompile()
        for node, body in checkpoints(gm):
            values = verifier.arguments(node, site.facts)[1:] if verifier else None
            self.run(body, replace(site.facts.info[node].region, opener=None), values)

    def _settle(self, site: Site, verifier: RewriteVerifier | None) -> None:
        graph, level = site.facts.graph, 0
        ran: dict[int, int] = {}  # by step, the number of firings when it last started
        seen: dict[int, int] = {}  # by each state that a pass left the graph in, the number of firings then
        stopped: set[str] = set()
        limit = MAX_DESCENDANTS + len(graph.nodes)  # a pass may change one node in each call
        while level < len(self.levels):
            count = len(self.fired)
            for step in self.levels[level]:
                if step.name in stopped or self._spent() or ran.get(id(step)) == len(self.fired):
                    continue
                ran[id(step)] = len(self.fired)
                if isinstance(step, Rule):
                    self._sweep(step, site, verifier)
                elif self._pass(step, site, verifier) and not isinstance(step, BuiltinPass):
                    since = seen.setdefault(snapshot(graph), len(self.fired))
                    if since < len(self.fired) or len(seen) > limit:
                        circle = self.fired[since:] or [step.name]
                        stopped.update(circle)
                        self._stop(circle)
            level = 0 if len(self.fired) > count else level + 1

    def _spent(self) -> bool:
        return self.options.max_rewrites is not None and len(self.fired) >= self.options.max_rewrites

    def _pass(self, step: Pass, site: Site, verifier: RewriteVerifier | None) -> bool:
        on_miss = lambda node, reason: self._note(step, Attempt(node, MATCHED, reason))
        with replace(site, on_miss=on_miss).entered():
            if not step.is_applicable(site.facts.graph):
                self._note(step, Attempt(None, 0, "is_applicable(graph) returned False"))
                return False
            before = verifier.outputs(site.facts) if verifier else []
            if not run_pass(step, site.facts):
                self._note(step, Attempt(None, 1, "apply(graph) returned False"))
                return False
        if verifier:
            verifier.check_pass(step, before, site.facts)
        self._fire(step, None)
        return True

    def _sweep(self, rule: Rule, site: Site, verifier: RewriteVerifier | None) -> None:
        facts = site.facts
        watched = rule is self.watched
        on_miss = lambda progress, node, reason: self._note(rule, Attempt(node, progress, reason))
        matchers = [Matcher(each, facts, on_miss if watched else None) for each in rule.patterns]
        work: dict[fx.Node, list[Matcher]] = defaultdict(list)
        for matcher in matchers:
            marks = set() if watched else matcher.pattern.marks
            for root in facts.by_op.get(matcher.pattern.op, ()):
                if marks <= facts.marks(root):
                    work[root].append(matcher)
        for root in sorted(work):
            if root in facts.info and root.users and not self._spent():
                matches = (match for matcher in work[root] for match in matcher.at(root))
                any(self._try(rule, match, site, verifier) for match in matches)

    def _try(self, rule: Rule, match: Match, site: Site, verifier: RewriteVerifier | None) -> bool:
        root = match.root
        # A refusal stands until something around the match changes.
        around = (x for node in match.nodes for x in (node, *node.users))
        setting = match.pattern, repr(match.bound), *around
        if setting in self._refused:
            return False
        try:
            rule.check_annotations(match.values())
            constants = self._check_progress(rule, match)
            patch = Patch(rule, match, site.facts, self.backend)
            with replace(site, match=match).entered():
                patch.build()
            with patch.discarded_on_error():
                self._check_device(patch)
                if rejection := first_error(match.nodes, site.facts, self.backend):
                    raise Miss(f"eager rejects the matched calls: {rejection}")
        except Exception as error:
            reason = str(error).partition("\n")[0]
            if not isinstance(error, Miss | GuardOnDataDependentSymNode):
                reason = f"its replacement raised {type(error).__name__}: {error}"
                self._warn(rule.name, f"rule {rule.name!r} was skipped, as {reason}")
            self._note(rule, Attempt(root, MATCHED, reason))
            self._refused.add(setting)
            return False
        if verifier:
            verifier.check_rule(patch, site.facts, site.fast)
        before = self._descent_of(match) or _Descent()
        before.family.size += 1
        descent = replace(before, firings=(*before.firings, (rule.name, repr(match.bound))))
        self._fire(rule, root)
        for node in patch.commit():
            self._descents[node], self._makers[node] = descent, (rule, len(self.fired), constants)
        return True

    def _check_device(self, patch: Patch) -> None:
        device = value_of(patch.last).device if patch.launches else None
        if (
            device
            and device.type != "cuda"
            and not (self.backend.runs_triton and self.backend.fuses_on(device))
        ):
            raise Miss('it launches a Triton kernel: that needs CUDA tensors, or {"interpret": True}')

    def _descent_of(self, match: Match) -> _Descent | None:
        """None if it takes in a node of the original graph, which can happen only so often."""
        return self._descents[match.root] if all(root in self._descents for root in match.roots) else None

    def _check_progress(self, rule: Rule, match: Match) -> str:
        """Raise Miss if firing here would go round in a circle. Returns the match's constants."""
        constants = repr(fx.map_arg(list(match.bound.values()), lambda node: None))
        descent = self._descent_of(match)
        if descent is None:
            return constants
        # Such as relu(x) -> barrier(relu(x)).
        makers = {self._makers.get(node) for node in match.nodes}
        if len(makers) == 1 and self._makers[match.root][::2] == (rule, constants):
            raise Miss("this is its own replacement")
        family, firings, firing = descent.family, descent.firings, (rule.name, repr(match.bound))
        if not family.stopped and (firing in firings or family.size >= MAX_DESCENDANTS):
            family.stopped = True
            first = firings.index(firing) if firing in firings else 0
            self._stop([name for name, _ in firings[first:]])
        if family.stopped:
            raise Miss("the rules that apply here undo each other, and were stopped")
        return constants

    def _fire(self, step: Rule | Pass, node: fx.Node | None) -> None:
        self.fired.append(step.name)
        log.debug("rewrite %d: %s at %s", len(self.fired), step.name, node or "the graph")
        self._note(step, Attempt(node, MATCHED, None))

    def _note(self, step: Rule | Pass | None, attempt: Attempt) -> None:
        if step is self.watched and step is not None:
            self.attempts.append(attempt)

    def _stop(self, names: list[str]) -> None:
        listed = ", ".join(map(repr, sorted(set(names))))
        message = f"rewriting by {listed} never settles, so it was stopped: do they undo each other?"
        self._warn(listed, message)

    def _warn(self, key: str, message: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            warnings.warn(message, RuleWarning, stacklevel=2)
