"""What torch records on the tensors that a compiled function is given."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import GlobalStateSource
from torch._functorch._aot_autograd.runtime_wrappers import _FirstInvocationContext
from torch._guards import TracingContext
from torch._subclasses import fake_tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from fxfuse._compat.patching import wrapping

is_wrapper = is_traceable_wrapper_subclass


def is_fake(x: Any) -> bool:
    """Whether the caller's tensor has no data. Under DDP, Dynamo passes fakes of its own for real ones."""
    own = getattr(TracingContext.try_get(), "fake_mode", None)
    return fake_tensor.maybe_get_fake_mode(x) not in (None, own)


def has_data(x: torch.Tensor) -> bool:
    """Fake and meta tensors have none, and nor does one whose storage was freed."""
    return not isinstance(x, fake_tensor.FakeTensor) and x.untyped_storage().data_ptr() != 0


def in_forward_mode() -> bool:
    """Whether dual tensors may exist. Dynamo is told to compile again when that changes."""
    if context := TracingContext.try_get():
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
    return forward_ad._current_level >= 0


def parts(x: Any) -> list[torch.Tensor]:
    """The tensors with strided memory of their own that it is, or that it wraps."""
    found = fake_tensor.get_plain_tensors(x, out=[]) if is_wrapper(x) else [x]
    plain = (torch.func.debug_unwrap(t) for t in found if isinstance(t, torch.Tensor))  # as under vmap
    return [t for t in plain if t.layout == torch.strided and not t.is_nested]


def without_aliasing_check(inputs: Sequence[Any]) -> contextlib.AbstractContextManager[None]:
    """AOTAutograd's check of custom ops, in the first call, fails on any op that is given a subclass."""
    plain = torch.Tensor, torch.nn.Parameter, fake_tensor.FakeTensor
    if all(type(x) in plain or is_wrapper(x) for x in inputs if isinstance(x, torch.Tensor)):
        return contextlib.nullcontext()
    return wrapping(_FirstInvocationContext, "__init__", lambda _, check: setattr(check, "_is_first", False))


def was_written(traced: Any) -> bool:
    """Whether Dynamo may have seen a write to its stand-in for an argument."""
    return isinstance(traced, torch.Tensor) and (traced.is_inference() or traced._version > 0)
