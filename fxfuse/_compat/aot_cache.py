"""AOTAutograd's way of saving and restoring its work, with a key and a store of ours.

Its own key hashes all of torch's source in each process, and its own store is Inductor's folder in /tmp.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol
from unittest import mock

import torch
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache, graph_compile
from torch._inductor.output_code import OutputCode
from torch._ops import OpOverload

from fxfuse._compat import fingerprint

Boxed = Callable[[list[Any]], Any]
_Cache: Any = autograd_cache.AOTAutogradCache


class Store(Protocol):
    def find(self, description: str) -> Any:
        """The entry for a graph that is described so, or None."""

    def keep(self, entry: Any) -> None:
        """Save the entry that `find` missed."""


class Deferred(functools.partial, OutputCode):  # type: ignore[type-arg, misc]
    """Calls the function that `make` gives, once it is needed. As a partial, it adds no Python frame."""

    make: Callable[[], Boxed] | None

    def __new__(cls, make: Callable[[], Boxed]) -> Deferred:
        self = super().__new__(cls, lambda args: self.start()(args))
        vars(self).update(make=make, _boxed_call=True)
        return self

    def __init__(self, make: Callable[[], Boxed]) -> None:
        pass

    def start(self) -> Boxed:
        if make := self.make:
            self.__setstate__((make(), (), None, vars(self) | {"make": None}))  # type: ignore[attr-defined]
        return self.func

    def __reduce__(self) -> Any:
        return Deferred, (self.make,)

    def post_compile(self, *_: Any) -> None:
        pass


@contextlib.contextmanager
def caching(store: Store | None) -> Iterator[list[Deferred]]:
    """Inside, AOTAutograd tries `store` before tracing. Its compilers must return `Deferred`s.

    The list gets the forward or inference graph that was found there.
    """
    # Precompilation wants AOTAutograd's entries for itself.
    if store is None or torch._dynamo.config.caching_precompile or config.bundled_autograd_cache:
        with config.patch(force_autograd_cache=False):
            yield []
        return
    ours, save = "fxfuse", _Cache.save
    found, guards_before = None, 0
    loaded: list[Deferred] = []

    def key(gm: Any, args: Sequence[Any], aot_config: Any, *_: Any) -> tuple[str, list[str]]:
        nonlocal found, guards_before
        found = store.find(fingerprint.of(gm, args, aot_config))
        guards_before = fingerprint.other_guards()
        loaded.extend([found.compiled_fw.result] if found else [])
        return ours, []

    def keep(name: str, entry: Any, remote: bool) -> None:
        if name != ours:  # Inductor is compiling a backward, in another thread
            save(name, entry, remote)
        elif fingerprint.other_guards() == guards_before:
            store.keep(entry)

    unwrapped = lambda function, _: function
    with (
        config.patch(
            force_autograd_cache=True, bundled_autograd_cache=True, enable_remote_autograd_cache=False
        ),
        mock.patch.multiple(autograd_cache, autograd_cache_key=key, SerializableCompiledFunction=unwrapped),
        mock.patch.object(graph_compile, "SerializableCompiledFunction", unwrapped),
        mock.patch.multiple(_Cache, _lookup=lambda *_: found and (found, b""), save=keep),
    ):
        yield loaded


def is_op(x: Any) -> bool:
    return isinstance(x, OpOverload)
