"""Asks eager whether it accepts a call, by making it in miniature. One that it rejects is left to it.

Fake tensors let many calls through that eager rejects, and a generated kernel would give them an answer.
"""

import contextlib
import functools
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfuse._compat.aten import is_random
from fxfuse._compat.storage import bare_kernels
from fxfuse.ir.backend import Backend
from fxfuse.lower.elementwise import ELEMENTWISE
from fxfuse.lower.miniature import Constant, Extent, Signature, TensorSpec, miniature

CPU = torch.device("cpu")
TRIAL = "fxfuse_trial"  # in a node's meta. The parts of a decomposed op inherit it, and aren't tried alone


@dataclass(frozen=True, eq=False)
class Trial:
    """A call on traced arguments, and what eager makes of it at the sizes seen while tracing."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    error: str | None


def rejection(node: fx.Node, backend: Backend) -> str | None:
    """Eager's error for the node, as a reason to leave it to eager."""
    if TRIAL not in node.meta:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        error = traced_error(node.target, args, kwargs, backend.device) if can_ask(backend) else None
        node.meta[TRIAL] = Trial(node.target, args, kwargs, error)
    return (error := node.meta[TRIAL].error) and f"eager rejects it: {error}"


def traced_error(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], device: torch.device) -> str | None:
    call = Signature.of(op, args, kwargs, device)
    traced = {symbol: symbol.hint for symbol in call.symbols()}
    # The example of a size that depends on data is a guess, and a large one.
    modest = {symbol: value if symbol.early else 2 for symbol, value in traced.items()}
    return error_of(call.at(traced), device) and error_of(call.at(modest), device)


def can_ask(backend: Backend) -> bool:
    """A plan for a GPU that holds none of its tensors takes every call to be valid: the CPU can't tell."""
    return torch.cuda.is_initialized() if backend.device.type == "cuda" else not backend.like_cuda


def error_of(call: Signature, device: torch.device) -> str | None:
    if (small := miniature(call)) is None:
        return None
    if device == CPU or _could_assert(small):
        return _attempt(small, CPU, _settings())
    # The first use of a kernel on a GPU loads it, or even compiles it, so the CPU answers where it can.
    if _is_routine(small) and _attempt(small, CPU, _settings()) is None:
        return None
    return _attempt(small, device, _settings())


def _could_assert(call: Signature) -> bool:
    """Indices are zeros, which only an empty dimension lacks. A failed assert would disable the GPU."""
    operands = call.operands()
    return any(x.is_index for x in operands) and any(0 in x.sizes for x in operands)


def _is_routine(call: Signature) -> bool:
    """Whether CUDA accepts it if the CPU does. They differ over integers, and over mixed dtypes.

    An elementwise op promotes alike on both, and its formula lists the dtypes that both have.
    """
    dtypes = {x.dtype for x in call.operands() if not x.is_index}
    one_float = len(dtypes) <= 1 and all(dtype.is_floating_point for dtype in dtypes)
    return (one_float or call.op in ELEMENTWISE) and not any(x.on_host for x in call.operands())


def _settings() -> tuple[Any, ...]:
    """The global state that a verdict may depend on."""
    strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled() and strict


@functools.lru_cache(2**14)
def _attempt(call: Signature, device: torch.device, settings: tuple[Any, ...]) -> str | None:
    try:
        run(call, device)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, OverflowError) as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return None


def run(call: Signature, device: torch.device) -> None:
    """Make the call on ones, which are valid as divisors and as probabilities, and on zeros as indices."""

    def real(x: TensorSpec | Extent | Constant) -> Any:
        if isinstance(x, TensorSpec):
            return torch.full(x.sizes, not x.is_index, dtype=x.dtype, device=CPU if x.on_host else device)
        if isinstance(x, Extent):
            return x.size
        return device if isinstance(x.value, torch.device) else x.value

    gpus = [] if device == CPU else [device]
    own_stream = torch.random.fork_rng(gpus) if is_random(call.op) else contextlib.nullcontext()
    with bare_kernels(), own_stream, warnings.catch_warnings(action="ignore"):
        call.op(**call.map(real))
