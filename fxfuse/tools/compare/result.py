"""What `compare` found, as plain data. The JSON report is these fields."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fxfuse.tools.compare.statistics import Estimate, median, ratio

EAGER = "eager"
# What a call of the program is.
INFERENCE, BOTH_WAYS = "inference", "forward and backward"
TRAINING_STEP, OPTIMIZER_STEP = "training step", "optimizer step"


@dataclass(frozen=True)
class Agreement:
    correct: bool
    detail: str  # how close it is, or what is wrong
    output_error: float | None  # relative, against float64
    gradient_error: float | None


@dataclass(frozen=True)
class KernelTime:
    name: str
    launches: float  # in one call
    seconds: float


@dataclass(frozen=True)
class Profile:
    """What the GPU did in each call."""

    samples: list[float]  # seconds in which it was busy
    launches: int
    kernels: list[KernelTime]

    @property
    def seconds(self) -> float:
        return median(self.samples).value


@dataclass(frozen=True)
class PlannedStep:
    """A generated kernel, which has source, or an eager call, which has a reason."""

    name: str
    bytes_moved: int
    lines: list[str]
    ops: list[str]
    source: str | None
    reason: str | None


@dataclass(frozen=True)
class PlannedBuffer:
    name: str
    nbytes: int
    first: int  # positions of commands
    last: int
    offset: int | None


@dataclass(frozen=True)
class Timeline:
    name: str
    commands: int
    buffers: list[PlannedBuffer]


@dataclass(frozen=True)
class PlanSummary:
    """What `explain` says. These are counts, and no measure of speed."""

    launches: int
    bytes_moved: int
    peak_bytes: int
    rewrites: list[str]
    steps: list[PlannedStep]
    timelines: list[Timeline]
    device: str = "cuda"  # that it is for


@dataclass(frozen=True)
class Interpreted:
    """The generated kernels, run in Triton's interpreter."""

    launches: int
    agreement: Agreement


@dataclass
class Arm:
    """One backend's results. What was not measured is None."""

    label: str
    settings: str = ""
    error: str | None = None  # what it raised, or why it is wrong
    agreement: Agreement | None = None
    cold_seconds: float | None = None
    warm_seconds: float | None = None
    samples: list[float] = field(default_factory=list)  # one wall time from each round
    speedup: float | None = None  # over eager; None unless it is correct
    peak_bytes: int | None = None
    profile: Profile | None = None
    plan: PlanSummary | None = None
    interpreted: Interpreted | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def correct(self) -> bool:
        return self.error is None and self.agreement is not None

    @property
    def wrong(self) -> bool:
        """It gave results, and they are not eager's."""
        return self.agreement is not None and not self.agreement.correct

    @property
    def seconds(self) -> float | None:
        """The median call."""
        return median(self.samples).value if self.samples else None

    @property
    def interval(self) -> tuple[float, float] | None:
        time = median(self.samples) if self.samples else None
        return (time.low, time.high) if time else None


@dataclass(frozen=True)
class Setup:
    subject: str
    inputs: list[str]
    backward: bool
    device: str  # "cpu" or "cuda"
    hardware: str
    versions: dict[str, str]
    date: str
    least_bytes: int  # each input read once, and each result written once
    copy_rate: float | None  # bytes a second, reads plus writes
    notes: list[str]
    kind: str | None = None  # such as INFERENCE


@dataclass(frozen=True, repr=False)
class Comparison:
    setup: Setup
    arms: list[Arm]

    def __getitem__(self, label: str) -> Arm:
        for arm in self.arms:
            if arm.label == label:
                return arm
        raise KeyError(f"no arm is labelled {label!r}; there are {', '.join(map(repr, self))}")

    def __iter__(self) -> Iterator[str]:
        return (arm.label for arm in self.arms)

    def speedup(self, label: str, over: str = EAGER, *, gpu: bool = False) -> Estimate | None:
        """By wall time or GPU time, with its interval and `.verdict`. None unless both arms are correct."""
        arms = self[over], self[label]
        samples: list[Any] = [arm.profile and arm.profile.samples if gpu else arm.samples for arm in arms]
        usable = all(arm.correct for arm in arms) and all(s and min(s) > 0 for s in samples)
        return ratio(*samples) if usable else None


@dataclass(frozen=True)
class Point:
    """One value of a sweep, with its comparison or with what kept that from being made."""

    value: Any
    comparison: Comparison | None
    error: str | None


@dataclass(frozen=True, repr=False)
class Sweep:
    parameter: str
    points: list[Point]

    def __getitem__(self, value: Any) -> Comparison:
        for point in self.points:
            if point.value == value and point.comparison:
                return point.comparison
        raise KeyError(f"no comparison has {self.parameter}={value}; there are {', '.join(self.labelled())}")

    def __iter__(self) -> Iterator[Any]:
        """The values that have a comparison."""
        return (point.value for point in self.points if point.comparison)

    def labelled(self) -> dict[str, Comparison]:
        return {f"{self.parameter}={value}": self[value] for value in self}

    def failures(self) -> list[str]:
        return [f"{self.parameter}={p.value} could not be run: {p.error}" for p in self.points if p.error]
