"""Finds the tensors and other state that a function or a value leads to."""

import functools
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LIBRARIES = {*sys.stdlib_module_names, "torch", "triton", "numpy"}


class Found(NamedTuple):
    path: str  # such as `model.norm.running_mean` or `args[0]`
    value: Any
    owned: bool  # part of an argument or a module, and not merely named by a function


def reach(roots: Mapping[str, Any]) -> Iterator[Found]:
    """Everything under `roots`, depth first. A tensor comes once for each path to it."""
    pending = [Found(path, value, True) for path, value in reversed(list(roots.items()))]
    seen: dict[tuple[int, bool], Any] = {}
    while pending:
        found = pending.pop()
        key = (id(found.value), found.owned)
        if key not in seen or isinstance(found.value, Tensor):
            seen[key] = found.value
            yield found
            pending += reversed(list(_parts(*found)))


def tensors(roots: Mapping[str, Any]) -> dict[str, Tensor]:
    """Each tensor under `roots` once, by its first path."""
    first: dict[int, Found] = {}
    for found in reach(roots):
        if isinstance(found.value, Tensor):
            first.setdefault(id(found.value), found)
    return {found.path: found.value for found in first.values()}


def _parts(path: str, value: Any, owned: bool) -> Iterator[Found]:
    if isinstance(value, Tensor):
        for name in value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else ():
            yield Found(f"{path}.{name}", getattr(value, name), owned)
    elif isinstance(value, dict):
        for position, (key, item) in enumerate(value.items()):
            yield Found(_entry(path, key if isinstance(key, str | int) else position), item, owned)
    elif isinstance(value, list | tuple | set):
        yield from (Found(f"{path}[{position}]", item, owned) for position, item in enumerate(value))
    elif isinstance(value, MethodType):
        yield from (Found(path, value.__self__, True), Found(path, value.__func__, False))
    elif isinstance(value, functools.partial):
        yield Found(path, value.func, False)
        yield Found(f"{path}.bound", (value.args, value.keywords), True)
    elif isinstance(value, FunctionType):
        yield from (Found(name, item, False) for name, item in _named_by(value))
    elif isinstance(value, torch.nn.Module | torch.optim.Optimizer):
        yield Found(path + ".", vars(value), True)
        yield Found(path, getattr(type(value), "forward", None), False)
    elif isinstance(value, SimpleNamespace) or _is_users_object(value):
        yield Found(path + ".", vars(value), owned)


def _entry(path: str, key: str | int) -> str:
    """The path of a dict's entry. That of a dict of attributes ends in a dot."""
    if not path.endswith("."):
        return f"{path}[{key!r}]"
    return path if key in ("_parameters", "_buffers", "_modules") else f"{path}{key}"


def _is_users_object(value: Any) -> bool:
    return not isinstance(value, type | ModuleType) and _is_users(type(value)) and hasattr(value, "__dict__")


def _is_users(definition: Any) -> bool:
    """Whether a class or function may hold the program's state, unlike a logger or a lock."""
    package = str(definition.__module__).partition(".")[0]
    return package not in _LIBRARIES


def _named_by(fn: FunctionType) -> Iterator[tuple[str, Any]]:
    yield f"{fn.__name__}.defaults", (fn.__defaults__, fn.__kwdefaults__)
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or ()):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    codes = [fn.__code__] if _is_users(fn) else []
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, CodeType)]
        for name in code.co_names:
            value = fn.__globals__.get(name)
            # Following functions into other modules would search whole libraries.
            if not isinstance(value, FunctionType) or value.__globals__ is fn.__globals__:
                yield name, value
