"""AOTAutograd's way of saving and restoring its work, with a key and a store of ours.

Its own key hashes all of torch's source in each process, and its own store is Inductor's folder in /tmp.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch
from torch._functorch import config
from torch._functorch._aot_autograd import autograd_cache, graph_compile
from torch._inductor.output_code import OutputCode

from fxfuse._compat import fingerprint
from fxfuse._compat.patching import configured, wrapping


def dangles_when_pickled(x: Any) -> bool:
    """Before torch 2.14, the record of a view gives its state as references to freed memory."""
    return isinstance(x, torch._C._functionalization.ViewMeta) and torch.__version__ < "2.14"


class CachePlace(Protocol):
    def find(self, description: str) -> Any:
        """The entry for a graph that is described so, or None."""

    def keep(self, entry: Any) -> None:
        """Save the entry that `find` missed."""


class Deferred(functools.partial, OutputCode):  # type: ignore[type-arg, misc]
    """Calls the function that `make` gives, once it is needed. As a partial, it adds no Python frame."""

    make: Callable[[], Any] | None

    def __new__(cls, make: Callable[[], Any]) -> Deferred:
        self = super().__new__(cls, lambda args: self.start()(args))
        vars(self).update(make=make, _boxed_call=True)
        return self

    def __init__(self, make: Callable[[], Any]) -> None:
        pass

    def start(self) -> Any:
        if make := self.make:
            self.__setstate__((make(), (), None, vars(self) | {"make": None}))  # type: ignore[attr-defined]
        return self.func

    def __reduce__(self) -> Any:
        return Deferred, (self.make,)

    def post_compile(self, *_: Any) -> None:
        pass


@contextlib.contextmanager
def caching(place: CachePlace | None) -> Iterator[list[Deferred]]:
    """Inside, AOTAutograd tries `place` before tracing. Its compilers must return `Deferred`s.

    The list gets the forward or inference graph that was found there.
    """
    # Precompilation wants AOTAutograd's entries for itself.
    if place is None or torch._dynamo.config.caching_precompile or config.bundled_autograd_cache:
        with configured(config, force_autograd_cache=False):
            yield []
        return
    found, guards_before = None, 0
    loaded: list[Deferred] = []

    def key(original: Any, gm: Any, args: Sequence[Any], aot_config: Any, *_: Any) -> tuple[str, list[str]]:
        nonlocal found, guards_before
        found = place.find(fingerprint.of(gm, args, aot_config))
        guards_before = fingerprint.other_guards()
        loaded.extend([found.compiled_fw.result] if found else [])
        return "fxfuse", []

    def keep(original: Any, key: str, entry: Any, remote: bool) -> None:
        if fingerprint.other_guards() == guards_before:
            place.keep(entry)

    unwrapped = lambda original, function, _: function  # the wrapper would add a Python frame to each call
    with (
        configured(
            config, force_autograd_cache=True, bundled_autograd_cache=True, enable_remote_autograd_cache=False
        ),
        wrapping(autograd_cache, "autograd_cache_key", key),
        wrapping(autograd_cache.AOTAutogradCache, "_lookup", lambda *_: found and (found, b"")),
        wrapping(autograd_cache.AOTAutogradCache, "save", keep),
        wrapping(autograd_cache, "SerializableCompiledFunction", unwrapped),
        wrapping(graph_compile, "SerializableCompiledFunction", unwrapped),
    ):
        yield loaded
