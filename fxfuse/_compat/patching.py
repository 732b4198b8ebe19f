"""The ways in which torch is patched. A patch holds inside its `with`, and for the thread that entered it.

While any thread is inside, torch's attribute is a switch, which gives the other threads the original.
AOTAutograd turns autograd's threads off while it traces, so a backward sees its forward's patches.
"""

import contextlib
import functools
import inspect
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any
from unittest import mock

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy


class _Thread(threading.local):
    def __init__(self) -> None:
        self.patches: dict[Any, list[Any]] = defaultdict(list)  # of each attribute, the innermost last


_thread, _lock = _Thread(), threading.Lock()
_switches: dict[Any, contextlib.ExitStack] = {}
_users: Counter[Any] = Counter()


@contextlib.contextmanager
def _switched(owner: Any, name: str, make_switch: Callable[[], Any], patch: Any) -> Iterator[None]:
    key = id(owner), name
    patches = _thread.patches[key]
    with _lock:
        if not _users[key]:
            installed = mock.patch.object(owner, name, make_switch(), create=not hasattr(owner, name))
            _switches.setdefault(key, contextlib.ExitStack()).enter_context(installed)
        _users[key] += 1
    patches.append(patch)
    try:
        yield
    finally:
        patches.remove(patch)
        with _lock:
            _users[key] -= 1
            if not _users[key]:
                _switches.pop(key).close()


def wrapping(owner: Any, name: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    """A call of the function `owner.name` becomes `wrapper(original, *args, **kwargs)`."""

    def make_switch() -> Any:
        original = getattr(owner, name)

        @hidden_from_dynamo
        def switch(*args: Any, **kwargs: Any) -> Any:
            function = original
            for each in _thread.patches[id(owner), name]:
                function = functools.partial(each, function)
            return function(*args, **kwargs)

        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        return staticmethod(switch) if is_static else switch

    return _switched(owner, name, make_switch, wrapper)


def shadowing(
    cls: type, name: str, values: Iterable[tuple[Any, Any]]
) -> contextlib.AbstractContextManager[None]:
    """Each instance of `cls` in `values` has the value beside it as its attribute `name`."""

    def make_switch() -> property:
        default = getattr(cls, name, None)

        def attributes(instance: Any) -> dict[str, Any]:
            for shadows in reversed(_thread.patches[id(cls), name]):
                if id(instance) in shadows:
                    return shadows[id(instance)]
            return vars(instance)

        get = hidden_from_dynamo(lambda instance: attributes(instance).get(name, default))
        put = hidden_from_dynamo(lambda instance, value: attributes(instance).update({name: value}))
        return property(get, put)

    return _switched(cls, name, make_switch, {id(instance): {name: value} for instance, value in values})


@contextlib.contextmanager
def configured(config: Any, **settings: Any) -> Iterator[None]:
    """`config.patch`, which in torch 2.11 would change the settings for all threads."""
    entries = [config._config[name] for name in settings]
    own = shadowing(type(entries[0]), "user_override", [(each, each.user_override) for each in entries])
    is_per_thread = isinstance(entries[0].user_override, ContextVar)
    with contextlib.nullcontext() if is_per_thread else own, config.patch(settings):
        yield


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """A compiled function may come to call it. Unlike `torch.compiler.disable`, this costs no time."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function
