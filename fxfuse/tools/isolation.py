"""Compile and run a user's function without leaving a trace."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse._compat.dynamo import PrivateCompile
from fxfuse._compat.storage import view_base
from fxfuse.tools.files import keeping_directory
from fxfuse.tools.snapshot import Snapshot


def private_compile(fn: Any, /, **keywords: Any) -> contextlib.AbstractContextManager[PrivateCompile]:
    """Its `.function` is `torch.compile(fn, **keywords)`, with a cache, limits and history of its own.

    Where `torch.compile` would give up and run in eager, past a limit or after an error, this raises.
    """
    return contextlib.closing(PrivateCompile(fn, keywords))


@contextlib.contextmanager
def preserved(
    fn: Any, args: Sequence[Any] | Tensor, kwargs: Mapping[str, Any] | None = None
) -> Iterator[tuple[tuple[Any, ...], dict[str, Any], Snapshot]]:
    """Yields `(args, kwargs, snapshot)`, and afterwards undoes what calling `fn` on them changed.

    The yielded tensors share the originals' memory but not their autograd history, so a backward
    pass stops at them. `snapshot.add(tensor)` protects something more.
    """
    if isinstance(args, Tensor):
        args = (args,)
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple of arguments, not {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise TypeError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    given = (tuple(args), dict(kwargs or {}))
    snapshot = Snapshot(fn, given)
    try:
        own_args, own_kwargs = stand_ins(given)
        with keeping_directory():
            yield own_args, own_kwargs, snapshot
    finally:
        snapshot.restore()


def stand_ins(value: Any) -> Any:
    """`value` with each plain tensor in its lists, tuples and dicts replaced by an alias."""
    return _stand_in(value, {})


def _stand_in(value: Any, made: dict[int, Any]) -> Any:
    if id(value) in made:
        return made[id(value)]
    if type(value) is Tensor and value.layout == torch.strided and not value.is_nested:
        result = _alias(value, made)
        result.__dict__.update(value.__dict__)  # mark_dynamic and its kin leave their marks here
    elif type(value) in (list, tuple):
        result = type(value)(_stand_in(item, made) for item in value)
    elif isinstance(value, tuple) and hasattr(value, "_make"):
        result = value._make(_stand_in(item, made) for item in value)
    elif isinstance(value, dict):
        result = copy.copy(value)
        for key, item in value.items():
            result[key] = _stand_in(item, made)
    else:
        return value
    made[id(value)] = result
    return result


@torch.enable_grad()
def _alias(tensor: Tensor, made: dict[int, Any]) -> Any:
    base = view_base(tensor)
    traits = lambda t: (t.dtype, t.requires_grad, t.is_conj(), t.is_neg())
    if base is not tensor and traits(base) == traits(tensor):
        # AOTAutograd needs to see the common base of arguments that overlap and are written to.
        return _stand_in(base, made).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    leaf = tensor.detach().requires_grad_(tensor.requires_grad)
    return leaf if tensor.is_leaf else _NotALeaf.apply(leaf)


class _NotALeaf(torch.autograd.Function):
    """The same memory as an intermediate result, which unlike a leaf may be written to."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.data

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
