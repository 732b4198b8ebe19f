"""`explain`: the plan that fxfuse would run on a CUDA GPU, or on this CPU."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch import fx

from fxfuse._compat.fakes import laid_out_as_by_cudnn
from fxfuse.backends.llvm.cpu import Cpu
from fxfuse.backends.triton.gpu import H100, Gpu
from fxfuse.compiler import Compiler
from fxfuse.lower.flex import choose_fused
from fxfuse.options import Options, check_choice
from fxfuse.schedule.plan import Plan
from fxfuse.tools.explain.rehearsal import rehearsal
from fxfuse.tools.explain.report import Report

NO_GRADIENT = "does not require grad and does not have a grad_fn"  # autograd, of a backward under no_grad


def explain(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool = False,
    options: Mapping[str, Any] | Options | None = None,
    target: Literal["cuda", "cpu"] = "cuda",
) -> Report:
    """Plan `fn(*args, **kwargs)` for the GPU that is present, or else for an H100; or for the CPU.

    It runs `fn` once in eager, to find every graph, and then undoes whatever that changed. Without
    `backward` the plan is for inference, as under `torch.no_grad()`, unless `fn` runs a backward itself.
    """
    chosen = Options.parse(options)
    check_choice("target", target, ("cuda", "cpu"))
    if target == "cpu":
        hardware: Gpu | Cpu = Cpu.host()
    else:
        hardware = Gpu.of(torch.device("cuda")) if torch.cuda.is_available() else H100
    plans: list[Plan] = []
    rewrites: list[str] = []
    seconds = 0.0

    def study(compiler: Compiler, gm: fx.GraphModule, inputs: Sequence[Any]) -> None:
        def record(module: fx.GraphModule, name: str, static: Sequence[int]) -> Callable[..., Any]:
            nonlocal seconds
            start = time.perf_counter()
            choose_fused(module, compiler.backend)
            plans.append(compiler.specialize(compiler.fuse(module, name)))
            seconds += time.perf_counter() - start
            return lambda args: None

        rewrites.extend(compiler.rehearse(gm, inputs, record))

    try:
        with (
            rehearsal(fn, args, kwargs, study, hardware, chosen) as call,
            torch.set_grad_enabled(backward),
            laid_out_as_by_cudnn() if target == "cuda" else contextlib.nullcontext(),
        ):
            call()
    except RuntimeError as error:
        if backward or NO_GRADIENT not in str(error):
            raise
        return explain(fn, args, kwargs, backward=True, options=chosen, target=target)
    if backward and plans and not any(each.program.name == "backward" for each in plans):
        raise ValueError(
            "backward=True, but no output needs a gradient: no argument or parameter requires one"
        )
    return Report.of(plans, rewrites, hardware, seconds)
