"""Which back end a graph gets."""

from collections.abc import Sequence

import torch

from fxfuse.backends.llvm.backend import LlvmBackend
from fxfuse.backends.llvm.cpu import Cpu
from fxfuse.backends.llvm.jit import require_toolchain
from fxfuse.backends.triton.backend import CudaBackend, InterpreterBackend
from fxfuse.backends.triton.build import toolchain
from fxfuse.backends.triton.gpu import INTERPRETER, Gpu
from fxfuse.backends.triton.triton_source import require_triton
from fxfuse.errors import ToolchainError, warn_once
from fxfuse.ir.backend import NO_KERNELS, Backend
from fxfuse.options import Options


def backend_for(devices: Sequence[torch.device], options: Options) -> Backend:
    """For a graph whose tensors are on these devices, the most used first."""
    gpus = [device for device in devices if device.type == "cuda"]
    try:
        if options.fuse and gpus:
            gpu = Gpu.of(gpus[0])
            toolchain(gpu.capability)
            return CudaBackend(gpus[0], like_cuda=True, fast=options.fast, gpu=gpu)
        if options.fuse and options.interpret:
            require_triton()
            return InterpreterBackend(fast=options.fast, gpu=INTERPRETER)
        if options.fuse and any(device.type == "cpu" for device in devices[:1]):
            cpu = Cpu.host()
            require_toolchain(cpu.instructions)
            return LlvmBackend(fast=options.fast, cpu=cpu)
    except ToolchainError as error:
        if options.on_error == "raise":
            raise
        warn_once(f"fxfuse generates no kernels: {error}")
    return NO_KERNELS
