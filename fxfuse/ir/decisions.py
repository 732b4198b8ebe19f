"""What a user's fusion policy is shown, and what it answered. All of it is plain data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]  # a dynamic size has its value while tracing


@dataclass(frozen=True)
class KernelSummary:
    ops: tuple[str, ...]  # named as `explain` names them
    lines: tuple[str, ...]  # of the user's source
    reads: tuple[Shape, ...]
    writes: tuple[Shape, ...]
    reduces: bool
    bytes_moved: int
    seconds: float  # the cost model's estimate

    def __str__(self) -> str:
        return f"[{' '.join(self.ops)}]"


@dataclass(frozen=True)
class Candidate:
    """A legal move: to merge two kernels, or to recompute in its readers a value that is now stored."""

    move: Literal["merge", "recompute"]
    graph: str  # "inference", "forward" or "backward"
    before: tuple[KernelSummary, ...]  # a value's writers come before its readers
    after: tuple[KernelSummary, ...]
    default: bool  # whether fxfuse would make the move

    @property
    def first(self) -> KernelSummary:
        return self.before[0]

    @property
    def second(self) -> KernelSummary:
        return self.before[-1]

    @property
    def seconds_saved(self) -> float:
        return sum(each.seconds for each in self.before) - sum(each.seconds for each in self.after)


Policy = Callable[
    [Candidate], bool | None
]  # True forces the move, False refuses it, None leaves it to fxfuse


@dataclass(frozen=True)
class Decision:
    candidate: Candidate
    answer: bool | None

    @staticmethod
    def of(policy: Policy, candidate: Candidate) -> "Decision":
        if not isinstance(answer := policy(candidate), bool | None):
            raise TypeError(f"a policy must return True, False or None, not {answer!r}")
        return Decision(candidate, answer)

    @property
    def taken(self) -> bool:
        return self.candidate.default if self.answer is None else self.answer

    @property
    def overrules(self) -> bool:
        return self.taken != self.candidate.default

    def __str__(self) -> str:
        move = self.candidate
        verb = ("refused", "forced")[self.taken] if self.overrules else ("skipped", "made")[self.taken]
        kernels = ", ".join(map(str, move.before))
        gain = f"estimated gain {move.seconds_saved * 1e6:,.1f} µs"
        return f"{verb} {move.move} in {move.graph}: {kernels} ({gain})"
