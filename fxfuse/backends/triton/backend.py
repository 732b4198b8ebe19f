"""The Triton back end. Its kernels are planned alike, whether a GPU or the interpreter runs them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fxfuse.backends.triton import platforms
from fxfuse.backends.triton.autotune import Autotuner
from fxfuse.backends.triton.codegen.kernel import TritonKernel, write_kernel
from fxfuse.backends.triton.cudagraphs import replay
from fxfuse.backends.triton.dropout_check import checked_threads
from fxfuse.backends.triton.gpu import H100, Gpu
from fxfuse.backends.triton.interpreter import user_kernels
from fxfuse.backends.triton.tiling import splitting
from fxfuse.backends.triton.tiling.packing import TritonLaunch, TritonPacker
from fxfuse.ir.backend import Backend, Boxed, Platform
from fxfuse.ir.buffers import Value
from fxfuse.ir.launches import Launch, RenderedKernel
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.steps import Kernel


@dataclass(frozen=True)
class TritonBackend(Backend):
    """It plans for a GPU, and can't run what it plans. `explain` needs no more."""

    generates_kernels = runs_triton = True
    gpu: Gpu = H100

    @property
    def hardware(self) -> Gpu:
        return self.gpu

    def count_parts(self, kernel: Kernel, launches: int) -> int:
        return splitting.count_parts(kernel, launches, self.gpu)

    def dropout_threads(self, dtype: torch.dtype, width: int) -> int:
        return self.gpu.processors * 2048  # an H100's. A plan's figures don't depend on it

    def packer(self, specialization: Specialization) -> TritonPacker:
        return TritonPacker(self.gpu, specialization)

    def render(
        self, launch: Launch, overwriting: Collection[Value], specialization: Specialization
    ) -> TritonKernel:
        assert isinstance(launch, TritonLaunch)
        return write_kernel(launch, overwriting, specialization, self.fast)

    def interpret(self, kernel: Any, grid: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        user_kernels.interpret(kernel, grid, args, kwargs)


class InterpreterBackend(TritonBackend):
    def dropout_threads(self, dtype: torch.dtype, width: int) -> int:
        return 0  # its tensors are the CPU's, whose generator is of another kind

    def load(self, kernels: Mapping[int, Any]) -> Platform:
        return platforms.in_interpreter({at: kernel.source for at, kernel in kernels.items()})


class CudaBackend(TritonBackend):
    def dropout_threads(self, dtype: torch.dtype, width: int) -> int:
        return checked_threads(self.device, dtype, width)

    def load(self, kernels: Mapping[int, Any]) -> Platform:
        sources = {at: kernel.source for at, kernel in kernels.items()}
        return platforms.on_cuda(sources, self.device, self.gpu.capability) if sources else Platform()

    def tuner(
        self, launches: Mapping[int, Launch], render: Callable[[Launch], RenderedKernel]
    ) -> Autotuner | None:
        return Autotuner(launches, render, self.device, self.gpu) if launches else None

    def replayed(self, run: Boxed, mutated: Sequence[int], static: Sequence[int]) -> Boxed:
        replaying = replay.Replayed(run, mutated, static, self.device)
        return lambda args: replaying(args)
