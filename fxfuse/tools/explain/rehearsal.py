"""Shows each of a function's graphs to a report, as the backend would get it for a GPU or the CPU."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxfuse._compat.cuda_autocast import autocast_as_on_cuda
from fxfuse.backends.llvm.backend import LlvmBackend
from fxfuse.backends.llvm.cpu import Cpu
from fxfuse.backends.triton.backend import TritonBackend
from fxfuse.backends.triton.gpu import Gpu
from fxfuse.compiler import Compiler, devices_in
from fxfuse.frontend.capture.restore import restore_ops
from fxfuse.ir.backend import NO_KERNELS, Backend
from fxfuse.options import Options
from fxfuse.tools.isolation import preserved, private_compile
from fxfuse.tools.reach import tensors

Study = Callable[[Compiler, fx.GraphModule, Sequence[Any]], None]  # is given Dynamo's graph and its inputs


@contextlib.contextmanager
def rehearsal(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    study: Study,
    hardware: Gpu | Cpu,
    options: Options,
) -> Iterator[Callable[[], int]]:
    """Yields a function that calls `fn` and counts its graphs. What the call changed is undone afterwards."""

    def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        run = fx.GraphModule(gm, copy.deepcopy(gm.graph))  # a rule may use an op that only CUDA has
        restore_ops(gm)
        study(Compiler(_planning_backend(devices_in(gm, inputs), hardware, options), options), gm, inputs)

        def protected(*given: Any) -> Any:
            snapshot.add([each for each in given if isinstance(each, torch.Tensor)])
            return run(*given)

        return protected

    def call() -> int:
        compiled.function(*own_args, **own_kwargs)
        return compiled.graphs

    stands_in = isinstance(hardware, Gpu) and not any(
        x.is_cuda for x in tensors({"": (fn, args, kwargs)}).values()
    )
    with (
        preserved(fn, args, kwargs) as (own_args, own_kwargs, snapshot),
        private_compile(fn, backend=backend) as compiled,
        autocast_as_on_cuda() if stands_in else contextlib.nullcontext(),
    ):
        yield call


def _planning_backend(devices: Sequence[torch.device], hardware: Gpu | Cpu, options: Options) -> Backend:
    """The tensors that stand for the GPU's are those off the CPU, if there are any."""
    if not options.fuse:
        return NO_KERNELS
    if isinstance(hardware, Cpu):
        if others := [each for each in devices if each.type != "cpu"]:
            raise ValueError(f"a plan for the CPU needs CPU tensors, and one is on {others[0]}")
        return LlvmBackend(fast=options.fast, cpu=hardware)
    rank = lambda each: (each.type != "cuda", each.type == "cpu")
    device = min(devices, key=rank, default=torch.device("cpu"))
    gpu = Gpu.of(device) if device.type == "cuda" and torch.cuda.is_available() else hardware
    return TritonBackend(device, like_cuda=True, fast=options.fast, gpu=gpu)
