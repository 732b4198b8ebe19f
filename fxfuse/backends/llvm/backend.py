"""The LLVM back end, for CPU tensors."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fxfuse._compat.native import multiplies_in_float32
from fxfuse.backends.llvm import launch, matmul, tiling
from fxfuse.backends.llvm.codegen.kernel import LlvmKernel, write_kernel
from fxfuse.backends.llvm.cpu import Cpu
from fxfuse.ir.backend import Backend, Platform
from fxfuse.ir.buffers import Value
from fxfuse.ir.launches import Launch
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.steps import Kernel


@dataclass(frozen=True, kw_only=True)
class LlvmBackend(Backend):
    generates_kernels = True
    needs_alignment = False
    scatters_in_order = True
    cpu: Cpu

    @property
    def hardware(self) -> Cpu:
        return self.cpu

    def count_parts(self, kernel: Kernel, launches: int) -> int:
        return tiling.count_parts(kernel, launches, self.cpu)

    def packer(self, specialization: Specialization) -> tiling.CpuPacker:
        return tiling.CpuPacker(self.cpu)

    def render(
        self, launch: Launch, overwriting: Collection[Value], specialization: Specialization
    ) -> LlvmKernel:
        return write_kernel(launch, overwriting, specialization, self.cpu)

    def load(self, kernels: Mapping[int, Any]) -> Platform:
        platform = launch.platform(kernels, self.cpu.instructions)
        # At a lower precision eager multiplies in bfloat16, which is faster still.
        if self.cpu.outruns_blas and multiplies_in_float32():
            return replace(platform, substitute=matmul.substitute)
        return platform
