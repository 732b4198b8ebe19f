"""What a rule may demand of its arguments: annotations, and `require`."""

import inspect
import linecache
import typing
from collections.abc import Callable
from dataclasses import dataclass
from types import UnionType
from typing import Annotated, Any

import torch
from torch import Tensor

from fxfuse.ir.dtypes import FLOATS, HALVES, INTEGERS
from fxfuse.ir.printer import dtype_name


class Miss(Exception):
    """The rule does not apply here. The message says why."""


class NoGradient(Miss):
    def __init__(self, cause: str) -> None:
        super().__init__(f"a gradient is needed here, and {cause}")


@dataclass(frozen=True)
class Guard:
    name: str
    sort: str  # what `check_rule` must make for it: "tensor", "tensors", "const", "dim" or "dtype"
    admits: Callable[[Any], bool]


def _tensor(name: str, admits: Callable[[torch.dtype], bool]) -> Guard:
    return Guard(name, "tensor", lambda value: isinstance(value, Tensor) and admits(value.dtype))


Float = Annotated[Tensor, _tensor("Float", lambda dtype: dtype in FLOATS)]
Half = Annotated[Tensor, _tensor("Half", lambda dtype: dtype in HALVES)]
Int = Annotated[Tensor, _tensor("Int", lambda dtype: dtype in INTEGERS)]
Bool = Annotated[Tensor, _tensor("Bool", lambda dtype: dtype is torch.bool)]
Const = Annotated[float, Guard("Const", "const", lambda value: type(value) in (int, float))]
Dim = Annotated[int, Guard("Dim", "dim", lambda value: type(value) is int)]

_CLASSES = {Tensor: "tensor", int: "const", bool: "flag", torch.dtype: "dtype"}


def guards_of(annotation: Any) -> list[Guard]:
    """The guards that an annotation stands for. A value must pass one of them."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return [part for part in parts if isinstance(part, Guard)] or guards_of(parts[0])
    if origin in (typing.Union, UnionType):
        return [guard for part in parts for guard in guards_of(part)]
    if origin is list:
        inner = guards_of(parts[0])
        each = lambda item: any(guard.admits(item) for guard in inner)
        name = f"list[{' | '.join(guard.name for guard in inner)}]"
        return [Guard(name, inner[0].sort + "s", lambda value: type(value) is list and all(map(each, value)))]
    if annotation is float:  # as in typing, an int will do
        return guards_of(Const)
    if annotation is Any:
        return [Guard("Any", "", lambda value: True)]
    if not isinstance(annotation, type):
        raise TypeError(f"{annotation!r} is not a guard: use Float, Half, Int, Bool, Const, Dim or a class")
    sort = _CLASSES.get(annotation, "")
    return [Guard(annotation.__name__, sort, lambda value: isinstance(value, annotation))]


def require(condition: Any, reason: str | None = None) -> None:
    """In a replacement: leave this match alone unless `condition` holds. `why` shows the reason.

    A condition on a dynamic size becomes one of Dynamo's guards.
    """
    if isinstance(condition, Tensor):
        raise TypeError("require() cannot depend on a tensor's values, only on its dtype, shape and device")
    if not condition:
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        assert caller is not None
        line = linecache.getline(caller.f_code.co_filename, caller.f_lineno).strip() or "require(...)"
        raise Miss(f"require failed: {reason}" if reason else f"`{line}` failed")


def describe(value: Any) -> str:
    """A short form of a bound value for messages."""
    if isinstance(value, Tensor):
        return f"{dtype_name(value.dtype)}{list(value.shape)}"
    return f"[{', '.join(map(describe, value))}]" if isinstance(value, list | tuple) else repr(value)
