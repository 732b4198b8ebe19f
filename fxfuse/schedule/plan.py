"""A graph as one kind of call runs it."""

from collections.abc import Mapping
from dataclasses import dataclass

from fxfuse.ir.launches import Launch, RenderedKernel
from fxfuse.ir.specialization import Specialization
from fxfuse.schedule.program import Program
from fxfuse.schedule.specialization_keys import Key, SpecializationKeys


@dataclass(frozen=True)
class Plan:
    program: Program
    kernels: Mapping[Launch, RenderedKernel]
    specialization_keys: SpecializationKeys
    key: Key  # the one that it was made for

    @property
    def specialization(self) -> Specialization:
        return self.specialization_keys.specialization(self.key)
