"""A made-up comparison with every part that a GPU run has, for the tests of the formats."""

from fxfuse.tools.compare.formats import ComparisonReport
from fxfuse.tools.compare.result import (
    Agreement,
    Arm,
    KernelTime,
    PlannedBuffer,
    PlannedStep,
    PlanSummary,
    Profile,
    Setup,
    Timeline,
)


def sample(text="text", seconds=1e-3, eager=2e-3, launches=2):
    """`text` stands wherever a user's words can."""
    samples = lambda median: [median * (1 + step / 500) for step in range(-6, 7)]
    right = Agreement(True, "close", 1e-7, None)
    profile = lambda median: Profile(samples(median / 2), 2, [KernelTime(text, 2, median / 2)])
    steps = [
        PlannedStep(text, 4000, [text], [text], text, None),
        PlannedStep(text, 100, [text], [], None, text),
    ]
    timeline = Timeline(text, 3, [PlannedBuffer(text, 400, 0, 1, None), PlannedBuffer(text, 800, 1, 2, None)])
    own = Arm(text, text, None, right, 2.0, 0.5, samples(seconds), eager / seconds, 1200, profile(seconds))
    own.plan, own.notes = PlanSummary(launches, 4100, 1200, [text], steps, [timeline]), [text]
    arms = [
        Arm(
            "eager",
            "",
            None,
            right,
            samples=samples(eager),
            speedup=1.0,
            peak_bytes=9000,
            profile=profile(eager),
        ),
        own,
        Arm("wrong", "", text, Agreement(False, text, 1e300, 0.5), samples=samples(1e-6)),
        Arm("failed", "", text),
    ]
    return ComparisonReport(
        Setup(text, [text], False, "cuda", text, {"torch": "2"}, "today", 10**9, 3e12, [text]), arms
    )
