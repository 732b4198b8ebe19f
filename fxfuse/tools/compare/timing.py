"""The timing loop: all arms, one call each in a new order, round after round."""

import contextlib
import random
import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from fxfuse.tools.compare.meters import Cpu, Cuda, profile_of
from fxfuse.tools.compare.result import EAGER, Arm
from fxfuse.tools.compare.subject import Subject

WARM_UPS = 3  # CUDA graphs are recorded on the second or third call
FEWEST_ROUNDS = 12  # with fewer than 8, not even the extremes hold the median 99 times in 100
MOST_ROUNDS = 1000


@dataclass
class Runner:
    arm: Arm
    step: Callable[[], Any]
    failed: bool = False


@contextlib.contextmanager
def blamed(arm: Arm) -> Iterator[None]:
    """Record an exception as the arm's error, so that the others go on. Eager's is the caller's."""
    try:
        yield
    except Exception as error:
        if arm.label == EAGER:
            raise
        arm.error = cause(error)


def cause(error: BaseException) -> str:
    error = getattr(error, "inner_exception", None) or error  # Dynamo wraps what a backend raises
    return f"{type(error).__name__}: {str(error).strip()}".removesuffix(": ")


class Timer:
    def __init__(self, subject: Subject, meter: Cpu, runners: list[Runner]) -> None:
        self._subject, self._meter, self._runners = subject, meter, runners
        self._order = random.Random(0)

    def warm_up(self) -> None:
        for _ in range(WARM_UPS):
            list(self._round(self._meter.seconds))
        for runner, peak in self._round(self._meter.peak_bytes):
            runner.arm.peak_bytes = peak

    def sample(self, budget: float) -> float:
        """`budget` is in seconds for each arm. Returns how often a second this process was preempted."""
        preemptions = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_nivcsw
        start, before = time.perf_counter(), preemptions()
        deadline = start + budget * len(self._runners)
        for done in range(MOST_ROUNDS):
            if done >= FEWEST_ROUNDS and time.perf_counter() > deadline:
                break
            for runner, seconds in self._round(self._meter.seconds):
                runner.arm.samples.append(seconds)
        return (preemptions() - before) / max(time.perf_counter() - start, 0.2)  # a blip is no load

    def profile(self, meter: Cuda) -> None:
        """After `sample`, because the profiler slows every launch."""
        order: list[Runner] = []

        def work() -> None:
            for _ in range(FEWEST_ROUNDS):
                order.extend(runner for runner, _ in self._round(meter.marked))

        calls = meter.trace(work)
        if len(calls) != len(order):
            raise RuntimeError(f"the profiler recorded {len(calls)} of {len(order)} calls")
        for runner in self._runners:
            if not runner.failed:
                own = [call for owner, call in zip(order, calls) if owner is runner]
                runner.arm.profile = profile_of(own)

    def _round(self, measure: Callable[[Callable[[], Any]], Any]) -> Iterator[tuple[Runner, Any]]:
        working = [runner for runner in self._runners if not runner.failed]
        for runner in self._order.sample(working, len(working)):
            if self._subject.writes:
                self._subject.reset()
            # Eager stays eager even if the model has compiled parts.
            stance: Any = "force_eager" if runner.arm.label == EAGER else "default"
            runner.failed = True
            with blamed(runner.arm), torch.compiler.set_stance(stance):
                torch.compiler.cudagraph_mark_step_begin()
                self._meter.flush()
                measured = measure(runner.step)
                runner.failed = False
            if runner.failed:
                runner.arm.samples.clear()
            else:
                yield runner, measured
