"""The entry point of `torch.compile(..., backend="fxfuse")`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fxfuse._compat.aot_cache import Deferred, caching
from fxfuse._compat.frames import skip_if_streams_switch
from fxfuse._compat.tensors import allowing_subclasses
from fxfuse._compat.triton_source import require_triton
from fxfuse.capture import capture
from fxfuse.capture.exposure import AS_TRACED, BeforeRules
from fxfuse.capture.fallback import guarding_overlap, needs_eager
from fxfuse.capture.restore import restore_ops
from fxfuse.ir.steps import leaves
from fxfuse.options import Options
from fxfuse.rewrite import rewrite
from fxfuse.runtime.backward import PlannedBackward
from fxfuse.runtime.build import toolchain
from fxfuse.runtime.errors import ToolchainError
from fxfuse.runtime.failures import give_up, planned_or_eager, warn_once
from fxfuse.runtime.warm import Slot
from fxfuse.target import INTERPRETER, Gpu, Target


def backend(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = Options.parse(options, mode)
    skip_if_streams_switch(gm)
    restore_ops(gm)
    if needs_eager(gm, inputs):
        return gm.forward
    target = target_for(devices_in(gm, inputs), chosen)
    checked = guarding_overlap(gm, inputs)
    before = BeforeRules(gm.graph)
    unread = before.unread() if rewrite(gm, chosen, target, inputs=inputs) else AS_TRACED
    slot = Slot(target, replace(chosen, rules=()), context=unread)

    def planned(module: fx.GraphModule, name: str, static: Sequence[int]) -> Deferred:
        if name == "backward":  # whose kernels are built at its first call, which may never come
            return Deferred(PlannedBackward(module, static, slot))
        first.append(Deferred(planned_or_eager(module, name, static, slot)))
        return first[-1]

    try:
        with caching(None if chosen.verify else slot) as first:
            compiled = capture(gm, inputs, target, chosen, planned, unread=unread)
    except Exception as error:
        give_up(error, chosen)
        return gm.forward
    for graph in first:
        graph.start()
    return checked(allowing_subclasses(inputs, compiled))


def devices_in(gm: fx.GraphModule, inputs: Sequence[Any]) -> list[torch.device]:
    """Those that the graph's tensors are on, the most used first."""
    traced = leaves([list(inputs), [node.meta.get("example_value") for node in gm.graph.nodes]])
    counts = Counter(each.device for each in traced if isinstance(each, torch.Tensor))
    return [device for device, _ in counts.most_common()]


def target_for(devices: Sequence[torch.device], options: Options) -> Target | None:
    """Where kernels will run, or None if there will be none."""
    gpus = [device for device in devices if device.type == "cuda"]
    try:
        if options.fuse and gpus:
            gpu = Gpu.of(gpus[0])
            toolchain(gpu.capability)
            return Target(gpus[0], gpu, like_cuda=True, fast=options.fast)
        if options.fuse and options.interpret:
            require_triton()
            return Target(torch.device("cpu"), INTERPRETER, like_cuda=False, fast=options.fast)
    except ToolchainError as error:
        if options.on_error == "raise":
            raise
        warn_once(f"fxfuse generates no kernels: {error}")
    return None
