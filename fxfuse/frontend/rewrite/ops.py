"""The ops that rewriting adds to a graph."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse._compat.rewriting import triton_launches
from fxfuse.ir.backend import Backend
from fxfuse.ir.symbolic import traced_value

_library = torch.library.Library("fxfuse", "FRAGMENT")


def with_gradient_of(value: Tensor, source: Tensor) -> Tensor:
    """`value`, whose gradient goes to `source`. What only `source`'s own value needs is never computed."""
    return torch.ops.fxfuse.with_gradient_of.default(value, source)


class _WithGradientOf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, source: Tensor) -> Tensor:
        # Not `detach`, whose views AOTAutograd would hand back with no gradient.
        same = torch.ops.aten._unsafe_view.default(value, value.shape)
        # A view may change the stride of a dimension of size 1, by which later ops choose their layouts.
        keeps_strides = list(map(traced_value, same.stride())) == list(map(traced_value, value.stride()))
        return same if keeps_strides or value._base is not None else value.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, grads[0]


# AOTAutograd traces through this, and then drops whatever of `source` the backward doesn't read.
_library.define("with_gradient_of(Tensor(a) value, Tensor source) -> Tensor(a)")
_library.impl("with_gradient_of", _WithGradientOf.apply, "CompositeImplicitAutograd")

# Replacements that launch Triton kernels can't be traced, so the graph calls them by name.
Launcher = Callable[[list[Tensor], list[int]], Any]  # it gives a tensor, or several
_launchers: dict[str, tuple[Launcher, Backend]] = {}
_names: dict[Any, str] = {}
_RETURNS = {"triton_replacement": "Tensor", "triton_replacement.several": "Tensor[]"}


def register_launcher(key: Any, label: str, launcher: Launcher, backend: Backend) -> str:
    if not _names:  # not at import, as it walks the stack and every loaded module
        for overload in _RETURNS:
            torch.library.register_fake(f"fxfuse::{overload}", _pretend_to_launch, lib=_library)
    name = _names.setdefault((key, type(backend)), f"{label} #{len(_names)}")
    _launchers.setdefault(name, (launcher, backend))
    return name


def interpreting(
    interpret: Callable[..., None], tensors: Sequence[Tensor]
) -> contextlib.AbstractContextManager[None]:
    """Inside, Triton launches go to `interpret`, unless these tensors are on a GPU."""
    return contextlib.nullcontext() if any(each.is_cuda for each in tensors) else triton_launches(interpret)


def _launch(name: str, tensors: list[Tensor], sizes: list[int]) -> Any:
    launcher, backend = _launchers[name]
    with interpreting(backend.interpret, tensors):
        return launcher(tensors, sizes)


def _pretend_to_launch(name: str, tensors: list[Tensor], sizes: list[int]) -> Any:
    with triton_launches(lambda *launch: None):
        launcher, _ = _launchers[name]
        return launcher(tensors, sizes)


for _overload, _returns in _RETURNS.items():
    _library.define(f"{_overload}(str name, Tensor[] tensors, SymInt[] sizes) -> {_returns}")
    _library.impl(_overload, _launch, "CompositeExplicitAutograd")
