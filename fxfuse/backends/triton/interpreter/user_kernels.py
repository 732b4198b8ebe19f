"""Runs the Triton kernels of a user's rule on CPU tensors."""

import inspect
import itertools
from typing import Any

import numpy as np
import torch


def interpret(kernel: Any, grid: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    """Run a launch on CPU tensors, with bounds checks. An autotuned kernel gets its first configuration."""
    from triton.runtime.autotuner import Autotuner, Heuristics
    from triton.runtime.jit import mangle_type

    from fxfuse.backends.triton.interpreter.evaluator import Evaluator
    from fxfuse.backends.triton.interpreter.memory import Memory, Span

    given = {**dict(zip(kernel.arg_names, args)), **kwargs}
    while isinstance(kernel, Autotuner | Heuristics):
        if isinstance(kernel, Autotuner):
            given |= kernel.configs[0].kwargs
        else:
            for name, compute in kernel.values.items():
                given[name] = compute(given)
        kernel = kernel.fn
    parameters = inspect.signature(kernel.fn).parameters
    given = {name: given.get(name, each.default) for name, each in parameters.items()}
    end = lambda x: x.untyped_storage().data_ptr() + x.untyped_storage().nbytes()
    spans = {name: Span(name, x.data_ptr(), end(x)) for name, x in given.items() if torch.is_tensor(x)}
    sizes = (*(grid(given) if callable(grid) else grid), 1, 1)[:3]
    run = Evaluator(Memory(list(spans.values())), sizes[0], False, {})
    run.builder.set_grid_dim(*sizes)
    for name, value in given.items():
        if name in spans:
            given[name] = run.argument(mangle_type(value), spans[name])
        elif "constexpr" not in str(parameters[name].annotation):
            given[name] = run.variable(value)
    with np.errstate(all="ignore"):
        for index in itertools.product(*map(range, sizes)):
            run.builder.set_grid_idx(*index)
            run.call((0, 0), kernel, **given)
