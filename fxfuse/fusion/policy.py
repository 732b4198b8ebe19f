"""Gives a user's policy the last word on each move that fusion has found to be legal."""

from collections.abc import Callable, Iterable
from typing import Literal

from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.decisions import Candidate, Decision, KernelSummary, Policy, Shape
from fxfuse.ir.sizes import hint
from fxfuse.ir.steps import Kernel
from fxfuse.ir.traffic import traffic


class Arbiter:
    def __init__(self, policy: Policy | None, graph: str, seconds: Callable[[Kernel], float]) -> None:
        self.policy, self.graph, self.seconds = policy, graph, seconds
        self.decisions: list[Decision] = []

    def allows(
        self,
        move: Literal["merge", "recompute"],
        before: Iterable[Kernel],
        after: Iterable[Kernel],
        default: bool,
    ) -> bool:
        if self.policy is None:
            return default
        candidate = Candidate(move, self.graph, self._summaries(before), self._summaries(after), default)
        self.decisions.append(decision := Decision.of(self.policy, candidate))
        return decision.taken

    def _summaries(self, kernels: Iterable[Kernel]) -> tuple[KernelSummary, ...]:
        return tuple(self._summary(kernel) for kernel in kernels if kernel.stores)

    def _summary(self, kernel: Kernel) -> KernelSummary:
        origins = sorted(kernel.origins)
        calls = dict.fromkeys((each.op, each.call) for each in origins)
        return KernelSummary(
            ops=tuple("mul" if op == "scale" else op for op, _ in calls),
            lines=tuple(dict.fromkeys(origin.line for origin in origins if origin.line)),
            reads=_shapes(kernel.reads),
            writes=_shapes(kernel.writes),
            reduces=bool(kernel.reductions),
            bytes_moved=traffic(kernel),
            seconds=self.seconds(kernel),
        )


def _shapes(values: Iterable[Value]) -> tuple[Shape, ...]:
    return tuple(tuple(map(hint, value.sizes)) for value in values if isinstance(value, Buffer))
