"""The GPU that a plan is made for."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

SECTOR = 32  # the bytes that a GPU moves to or from memory at a time


@dataclass(frozen=True)
class Gpu:
    """What the scheduler knows of a GPU. Tests describe a small one to reach every schedule."""

    name: str = "NVIDIA H100"
    capability: int = 90
    processors: int = 132
    registers: int = 65536  # 32-bit registers in one multiprocessor
    bandwidth: float = 3.0e12  # bytes a second, reads plus writes, of a large device-to-device copy
    launch_seconds: float = 2e-6  # an estimate of what one more launch adds to a busy stream
    max_programs: int | None = None  # blocks grow to keep a grid below this

    @staticmethod
    def of(device: torch.device) -> Gpu:
        found = torch.cuda.get_device_properties(device)
        capability = found.major * 10 + found.minor
        return replace(H100, name=found.name, capability=capability, processors=found.multi_processor_count)


H100 = Gpu()
# The interpreter's time goes by the number of programs, not by their size.
INTERPRETER = replace(H100, name="Triton's interpreter", max_programs=16)
