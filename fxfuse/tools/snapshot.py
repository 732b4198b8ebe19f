"""A record of everything that a call may change, and the means to put it back."""

import functools
import random
from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from fxfuse._compat.dynamo import keep_version, uncompiled
from fxfuse.tools.reach import reach


class Snapshot:
    """Records random state, and the tensors and objects that `fn` and `values` lead to.

    The lists, dicts and attributes of an argument or a module are put back too. Those that a function
    only names, in its closure or its globals, are searched for tensors and modules but left as they are.
    """

    def __init__(self, fn: Any, values: Any) -> None:
        self.generators: dict[torch.Generator, Tensor] = {}
        self._seen: dict[int, Any] = {}
        self._memory: dict[torch.UntypedStorage, Tensor] = {}
        self._containers: list[tuple[Any, list[Any]]] = []
        self._undo: list[Callable[[], Any]] = [
            functools.partial(random.setstate, random.getstate()),
            functools.partial(numpy.random.set_state, numpy.random.get_state()),
        ]
        self.add((torch.default_generator, torch.cuda.default_generators, values, uncompiled(fn)))

    def add(self, root: Any) -> None:
        """Record a tensor, or whatever `root` leads to, as it is now. What is known already is kept."""
        for _, value, owned in reach({"": root}):
            if id(value) in self._seen:
                continue
            if isinstance(value, Tensor):
                self._record_tensor(value)
            elif isinstance(value, torch.Generator):
                self.generators[value] = value.get_state()
            elif isinstance(value, list | dict | set) and owned:
                self._containers.append((value, _contents(value)))
            else:
                continue
            self._seen[id(value)] = value

    def restore(self) -> bool:
        """Puts everything back, and says whether any value other than random state had changed."""
        written = [storage for storage in self._memory if not self._is_intact(storage)]
        for storage in written:  # and no others: they may be read-only mappings
            saved = self._memory[storage]
            if storage.nbytes() != saved.nbytes:
                storage.resize_(saved.nbytes)
            _bytes_of(storage).copy_(saved)
        edited = self.edits()
        for container, old in edited:
            _refill(container, old)
        for generator, state in self.generators.items():
            generator.set_state(state)
        moved = [undo() for undo in reversed(self._undo)]  # the first record of a shared version counter wins
        return bool(written or edited or any(moved))

    def edits(self) -> list[tuple[Any, list[Any]]]:
        """The lists, dicts and sets that now hold other objects, each with what it held."""
        ids = lambda items: list(map(id, items))
        return [(now, old) for now, old in self._containers if ids(_contents(now)) != ids(old)]

    def is_unchanged(self, tensor: Tensor) -> bool:
        """Whether the tensor's memory was recorded, and holds what it did then."""
        return self.has_memory_of(tensor) and self._is_intact(_storage(tensor))

    def has_memory_of(self, tensor: Tensor) -> bool:
        return _storage(tensor) in self._memory

    def drew_random_numbers(self) -> bool:
        return any(not torch.equal(g.get_state(), state) for g, state in self.generators.items())

    def _is_intact(self, storage: Any) -> bool:
        return torch.equal(_bytes_of(storage), self._memory[storage])

    def _record_tensor(self, tensor: Tensor) -> None:
        if torch.nn.parameter.is_lazy(tensor):
            raise ValueError("the model has lazy parameters that a call would initialise: call it once first")
        self._undo.append(keep_version(tensor))
        if tensor.is_leaf:
            self._undo.append(functools.partial(_reset_leaf, tensor, tensor.requires_grad, tensor.grad))
            self.add(tensor.grad)
        storage = _storage(tensor)
        if storage is not None and storage.device.type != "meta" and storage not in self._memory:
            self._memory[storage] = _bytes_of(storage).clone()
        if type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_nested:
            # This undoes `resize_`, `t_` and `tensor.data = ...`, and any write to a sparse tensor.
            data = tensor.data
            kept = (lambda: data) if storage is not None else data.clone().clone
            self._undo.append(lambda: setattr(tensor, "data", kept()))


def _storage(tensor: Tensor) -> torch.UntypedStorage | None:
    plain = tensor.layout == torch.strided and not hasattr(tensor, "__tensor_flatten__")
    return tensor.untyped_storage() if plain else None


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _reset_leaf(tensor: Tensor, requires_grad: bool, grad: Tensor | None) -> bool:
    """Says whether it had been given another gradient."""
    if not tensor.is_leaf:  # it was overwritten with something differentiable
        tensor.detach_()
    if tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)
    replaced, tensor.grad = tensor.grad is not grad, grad
    return replaced


def _contents(container: Any) -> list[Any]:
    """The items, or for a dict its keys and values in turn."""
    return [x for pair in container.items() for x in pair] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    container.clear()
    if isinstance(container, list):
        container.extend(contents)
    else:
        container.update(
            dict(zip(contents[::2], contents[1::2])) if isinstance(container, dict) else contents
        )
