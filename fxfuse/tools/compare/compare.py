"""`fxfuse.compare`: is each backend right, is it faster, by how much, and why. See docs/compare.md."""

import contextlib
import dataclasses
import gc
import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from fxfuse._compat.dynamo import PrivateCompile, uncompiled
from fxfuse._compat.measuring import await_compile_workers
from fxfuse.tools.compare import arms, facts
from fxfuse.tools.compare.arms import Keywords
from fxfuse.tools.compare.caches import caches_in
from fxfuse.tools.compare.formats import ComparisonReport
from fxfuse.tools.compare.judge import Judge
from fxfuse.tools.compare.meters import Cuda, meter_for
from fxfuse.tools.compare.result import EAGER, Agreement, Arm, Interpreted
from fxfuse.tools.compare.subject import Observation, Subject
from fxfuse.tools.compare.timing import Runner, Timer, blamed, cause
from fxfuse.tools.isolation import preserved, private_compile

BUSY = 40  # preemptions a second. A process with cores to itself has a few, and one that shares them 100
RECOMPILES = "it recompiles on most calls, so it has no steady time (TORCH_LOGS=recompiles)"
_started: set[tuple[str, Any]] = set()  # backends by name, each with a device that it has compiled for


def compare(
    model: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool = False,
    backends: Iterable[Any] | Mapping[str, Any] = (EAGER, "inductor", "fxfuse"),
    budget: float = 1.0,
    warm: bool = True,
    plan: bool = True,
    interpret: bool = False,
    progress: bool = True,
) -> ComparisonReport:
    """Check and time `model(*args, **kwargs)` under each backend, against eager.

    `backends` lists backends, or maps labels to `torch.compile` keywords. `budget` is the seconds
    of steady calls for each arm. `warm` also times a start from a filled cache. `plan` adds what
    `explain` says of each fxfuse arm, and on the CPU `interpret` also checks its generated kernels.
    """
    if not callable(model):
        raise TypeError(f"model must be a function or an nn.Module, not {type(model).__name__}")
    if not isinstance(budget, int | float) or not budget >= 0:
        raise ValueError(f"budget must be a number of seconds, not {budget!r}")
    settings = arms.parse(backends)
    results = {label: Arm(label, arms.describe(keywords)) for label, keywords in settings.items()}
    own = [label for label in settings if arms.is_fxfuse(settings[label])]
    model = uncompiled(model)
    with contextlib.ExitStack() as stack:
        stages = 3 + len(settings) + len(own) * (plan or interpret)
        stage = stack.enter_context(_stages(stages, progress))
        stack.enter_context(torch.set_grad_enabled(backward))
        subject = Subject(model, *stack.enter_context(preserved(model, args, kwargs)), backward)
        stage("eager and float64")
        run = _Run(subject, stack)
        stage("tracing")
        run.trace()
        for label, keywords in settings.items():
            stage(f"compiling {label}")
            with blamed(results[label]):
                run.start(results[label], arms.resolved(keywords), warm)
        stage("timing")
        run.time(budget)
        for label, arm in results.items():
            if arm.samples and isinstance(run.meter, Cuda) and arms.replays_graphs(settings[label]):
                arm.peak_bytes = None
                arm.notes.append("no peak memory, since a CUDA graph holds its own between calls")
        for label in own if plan or interpret else ():
            stage(f"{label}'s kernels")
            arm = results[label]
            if plan and arm.agreement:
                with _noted(arm.notes, "no plan"):
                    arm.plan = facts.plan(subject, arms.fxfuse_options(settings[label]), run.meter)
            if interpret and arm.correct and not isinstance(run.meter, Cuda):
                with blamed(arm):
                    run.interpret(arm, settings[label])
        setup = facts.setup(subject, run.judge.eager, run.meter, run.notes)
    comparison = ComparisonReport(setup, [run.eager, *results.values()])
    for arm in comparison.arms:
        speedup = comparison.speedup(arm.label)
        arm.speedup = speedup.value if speedup else None
    return comparison


class _Run:
    """The stages of one comparison. What must outlive a stage is closed with `stack`."""

    def __init__(self, subject: Subject, stack: contextlib.ExitStack) -> None:
        self.subject, self._stack = subject, stack
        meter_for(subject.state().values())  # to refuse meta tensors before they are run
        self._root = stack.enter_context(tempfile.TemporaryDirectory(prefix="fxfuse-compare-"))
        stack.enter_context(caches_in(self._new_folder()))
        subject.settle()
        stack.enter_context(torch.set_grad_enabled(subject.needs_grad))
        self.judge = Judge(subject)
        seen = self.judge.eager.items() | self.judge.eager.untouched
        self.meter = meter_for(value for value in seen.values() if isinstance(value, torch.Tensor))
        self.eager = Arm(EAGER, agreement=self.judge.judge(self.judge.eager, subject.fn))
        self.notes: list[str] = []
        self._compiled: list[tuple[Runner, PrivateCompile]] = []

    def trace(self) -> None:
        """Spare the first arm the imports and look-ups that tracing a program for the first time sets off."""
        with contextlib.suppress(Exception), private_compile(self.subject.fn, backend="eager") as compiled:
            self._first_call(compiled, self._new_folder())

    def start(self, arm: Arm, keywords: Keywords, warm: bool) -> None:
        """Compile from an empty cache and then from the filled one, and check each first result."""
        self._prime(keywords)
        folder = self._new_folder()
        with contextlib.ExitStack() as last:
            for start in ["cold_seconds", "warm_seconds"][: 1 + warm]:
                last.close()
                compiled = last.enter_context(private_compile(self.subject.fn, **keywords))
                seconds, observed = self._first_call(compiled, folder)
                setattr(arm, start, seconds)
                _record(arm, self.judge.judge(observed, compiled.function))
                del observed
            self._stack.enter_context(last.pop_all())
        self._compiled.append((Runner(arm, self.subject.step(compiled.function)), compiled))

    def time(self, budget: float) -> None:
        runners = [Runner(self.eager, self.subject.step(self.subject.fn)), *(r for r, _ in self._compiled)]
        timer = Timer(self.subject, self.meter, runners)
        timer.warm_up()
        graphs = [compiled.graphs for _, compiled in self._compiled]
        if timer.sample(budget) > BUSY:
            self.notes.append("Other programs were competing for the CPU, which distorts these times.")
        if isinstance(self.meter, Cuda):
            with _noted(self.notes, "There are no GPU times"):
                timer.profile(self.meter)
        self.subject.reset()
        for (runner, compiled), before in zip(self._compiled, graphs):
            arm = runner.arm
            if more := compiled.graphs - before:
                arm.notes.append(f"it compiled {more} more graphs while it was timed")
                if arm.correct and more >= len(arm.samples) / 2:
                    arm.error = RECOMPILES
            if arm.correct:  # a replayed graph or a reused buffer can go wrong only now
                with blamed(arm):
                    observed = self.subject.observe(compiled.function)
                    _record(arm, self.judge.judge(observed, compiled.function), "after many calls, ")

    def interpret(self, arm: Arm, keywords: Keywords) -> None:
        from fxfuse.backends.triton.interpreter.launch import recording

        options = dataclasses.replace(arms.fxfuse_options(keywords), interpret=True, on_error="raise")
        keywords = arms.resolved(keywords) | {"mode": None, "options": dict(vars(options))}
        with private_compile(self.subject.fn, **keywords) as compiled:
            with recording() as launches:
                observed = self.subject.observe(compiled.function)
            arm.interpreted = Interpreted(len(launches), self.judge.judge(observed, compiled.function))
        if not arm.interpreted.agreement.correct:
            _record(arm, arm.interpreted.agreement, "in the interpreter, ")

    def _prime(self, keywords: Keywords) -> None:
        """Pay the backend's costs for each process, such as imports and worker pools, off the clock."""
        backend, device = keywords.get("backend", "inductor"), self.meter.device
        if isinstance(backend, str):
            if (backend, device) in _started:
                return
            _started.add((backend, device))
        with (
            contextlib.suppress(Exception),
            private_compile(_trifle, **keywords) as compiled,
            torch.enable_grad(),
        ):
            compiled.function(torch.ones(64, device=device, requires_grad=True)).backward()
            if backend == "inductor" and device.type == "cuda":
                await_compile_workers()

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self._root))

    def _first_call(self, compiled: PrivateCompile, folder: Path) -> tuple[float, Observation]:
        clock = []

        @contextlib.contextmanager
        def stopwatch() -> Iterator[None]:
            self.meter.wait()
            clock.append(time.perf_counter())
            yield
            self.meter.wait()
            clock.append(time.perf_counter())

        self.subject.reset()
        with caches_in(folder):
            gc.collect()  # or this arm may pay for the garbage of the one before
            observed = self.subject.observe(compiled.function, around=stopwatch())
        if not compiled.graphs:
            raise RuntimeError("Dynamo captured no graph, so the backend would never run")
        return clock[1] - clock[0], observed


def _trifle(x: torch.Tensor) -> torch.Tensor:
    return (x.sin() * x).sum()


def _record(arm: Arm, agreement: Agreement, when: str = "") -> None:
    """An arm that was wrong once stays wrong."""
    if not arm.wrong:
        arm.agreement = agreement
        arm.error = None if agreement.correct else when + agreement.detail


@contextlib.contextmanager
def _noted(notes: list[str], what: str) -> Iterator[None]:
    """For an extra whose failure should not cost the user the timings."""
    try:
        yield
    except Exception as error:
        notes.append(f"{what}: {cause(error)}")


@contextlib.contextmanager
def _stages(count: int, shown: bool) -> Iterator[Callable[[str], None]]:
    layout, done = "{bar:20} {n}/{total} {elapsed} {desc}", itertools.count()
    with tqdm(total=count, disable=not shown, leave=False, bar_format=layout) as bar:

        def stage(name: str) -> None:
            bar.n = next(done)
            bar.set_description_str(name)

        yield stage
