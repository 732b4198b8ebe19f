"""A record of everything that a call may change, and the means to put it back."""

from __future__ import annotations

import functools
import random
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy
import torch
from torch import Tensor

from fxfuse._compat.dynamo import keep_version, uncompiled


class Snapshot:
    """Records random state, and the tensors and objects that `fn` and `values` lead to.

    The lists and dicts of an argument or an object are put back too. Those that a function only
    names, in its closure or its globals, are searched for tensors and objects but left as they are.
    """

    def __init__(self, fn: Any, values: Any) -> None:
        self.tensors: list[Tensor] = []
        self._seen: dict[tuple[int, bool], Any] = {}
        self._memory: dict[torch.UntypedStorage, Tensor] = {}
        self._undo: list[Callable[[], Any]] = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(numpy.random.set_state, numpy.random.get_state()),
        ]
        self.add([torch.default_generator, *torch.cuda.default_generators, values, uncompiled(fn)])

    def add(self, value: Any) -> None:
        """Record a tensor, or whatever `value` leads to, as it is now. What is known already is kept."""
        pending = [(value, True)]
        while pending:
            value, owned = pending.pop()
            key = (id(value), owned and isinstance(value, list | tuple | dict | set))
            if key not in self._seen:
                self._seen[key] = value
                pending += reversed(list(self._record(value, owned)))

    def restore(self) -> None:
        for storage, saved in self._memory.items():
            if storage.nbytes() < saved.nbytes:
                storage.resize_(saved.nbytes)
            now = _bytes_of(storage)[: saved.nbytes]
            if not torch.equal(now, saved):  # memory that was not written may be a read-only mapping
                now.copy_(saved)
        for undo in reversed(self._undo):  # the earliest record of a shared version counter wins
            undo()

    def _record(self, value: Any, owned: bool) -> Iterator[tuple[Any, bool]]:
        """Records `value` itself, and yields what it leads to."""
        if isinstance(value, Tensor):
            self._record_tensor(value)
            if hasattr(value, "__tensor_flatten__"):
                yield from ((getattr(value, name), True) for name in value.__tensor_flatten__()[0])
        elif isinstance(value, torch.Generator):
            self._undo.append(functools.partial(value.set_state, value.get_state()))
        elif isinstance(value, list | tuple | dict | set):
            items = list(value.items() if isinstance(value, dict) else value)
            if owned and not isinstance(value, tuple):
                self._undo.append(functools.partial(_refill, value, items))
            yield from ((item, owned) for item in (value.values() if isinstance(value, dict) else value))
        elif isinstance(value, MethodType):
            yield from ((value.__self__, True), (value.__func__, False))
        elif isinstance(value, functools.partial):
            yield from ((value.func, False), (value.args, True), (value.keywords, True))
        elif isinstance(value, FunctionType):
            yield from ((item, False) for item in _named_by(value))
        elif isinstance(value, torch.nn.Module | torch.optim.Optimizer | SimpleNamespace):
            yield vars(value), True
        elif (
            hasattr(value, "__dict__") and not isinstance(value, type | ModuleType) and _is_users(type(value))
        ):
            yield vars(value), owned

    def _record_tensor(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("the model has lazy parameters that a call would initialise: call it once first")
        self.tensors.append(tensor)
        self._undo.append(keep_version(tensor))
        if tensor.is_leaf:
            self._undo.append(functools.partial(_reset_leaf, tensor, tensor.requires_grad, tensor.grad))
            if tensor.grad is not None:
                self.add(tensor.grad)
        if hasattr(tensor, "__tensor_flatten__") or tensor.is_nested:
            return
        strided = tensor.layout == torch.strided
        if type(tensor) in (Tensor, torch.nn.Parameter):  # undoes `resize_`, `t_` and `tensor.data = ...`
            self._undo.append(
                functools.partial(setattr, tensor, "data", tensor.data if strided else tensor.data.clone())
            )
        if (
            strided
            and (storage := tensor.untyped_storage()).device.type != "meta"
            and storage not in self._memory
        ):
            self._memory[storage] = _bytes_of(storage).clone()


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _reset_leaf(tensor: Tensor, requires_grad: bool, grad: Tensor | None) -> None:
    if not tensor.is_leaf:  # it was overwritten with something differentiable
        tensor.detach_()
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    tensor.grad = grad


def _refill(container: Any, items: list[Any]) -> None:
    flat = lambda items: [id(x) for item in items for x in (item if isinstance(container, dict) else [item])]
    if flat(items) != flat(container.items() if isinstance(container, dict) else container):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(
            dict(items) if isinstance(container, dict) else items
        )


def _is_users(definition: Any) -> bool:
    """Whether a class or function may hold the program's state, unlike a logger or a lock."""
    package = str(definition.__module__).partition(".")[0]
    return package not in sys.stdlib_module_names and package not in ("torch", "triton", "numpy")


def _named_by(fn: FunctionType) -> Iterator[Any]:
    yield from (fn.__defaults__, fn.__kwdefaults__)
    for cell in fn.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    codes = [fn.__code__] if _is_users(fn) else []
    for code in codes:
        codes += [const for const in code.co_consts if isinstance(const, CodeType)]
        for value in (fn.__globals__[name] for name in code.co_names if name in fn.__globals__):
            if not isinstance(value, FunctionType) or value.__globals__ is fn.__globals__:
                yield value
