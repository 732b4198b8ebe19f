"""Shows each of a function's graphs to a report, as the backend would get it for a GPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from fxfuse.backend import devices_in
from fxfuse.options import Options
from fxfuse.report.isolation import preserved, private_compile
from fxfuse.target import Gpu, Target

# Takes Dynamo's graph, its inputs and its target, and gives the graph to run in eager in its place.
Study = Callable[[fx.GraphModule, Sequence[Any], Target | None], fx.GraphModule]


@contextlib.contextmanager
def rehearsal(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    study: Study,
    gpu: Gpu,
    options: Options,
) -> Iterator[Callable[[], int]]:
    """Yields a function that calls `fn` and counts its graphs. What the call changed is undone afterwards."""

    def backend(gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        run = study(gm, inputs, _target(devices_in(gm, inputs), gpu, options))

        def protected(*given: Any) -> Any:
            snapshot.add([each for each in given if isinstance(each, torch.Tensor)])
            return run(*given)

        return protected

    def call() -> int:
        compiled(*own_args, **own_kwargs)
        return compiled.graphs

    with (
        preserved(fn, args, kwargs) as (own_args, own_kwargs, snapshot),
        private_compile(fn, backend=backend) as compiled,
    ):
        yield call


def _target(devices: Sequence[torch.device], gpu: Gpu, options: Options) -> Target | None:
    """The tensors that stand for the GPU's are those off the CPU, if there are any."""
    device = min(
        devices, key=lambda each: (each.type != "cuda", each.type == "cpu"), default=torch.device("cpu")
    )
    gpu = Gpu.of(device) if device.type == "cuda" and torch.cuda.is_available() else gpu
    return Target(device, gpu, like_cuda=True, fast=options.fast) if options.fuse else None
