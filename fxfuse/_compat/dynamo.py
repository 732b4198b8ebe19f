"""Dynamo's state for each code object, and how to keep one `torch.compile` apart from the rest.

Dynamo keeps its cache, its recompile limit and its history of dynamic sizes on the code object,
whatever the backend. The top frame can be given a code object of its own, but the frames that it
calls after a graph break cannot, so Dynamo's frame callback is wrapped as well.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch._C._dynamo import eval_frame as frames
from torch._dynamo import config, convert_frame, decorators, eval_frame, pgo, trace_rules
from torch._dynamo.external_utils import wrap_inline
from torch._dynamo.guards import DeletedGuardManagerWrapper
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.utils import CleanupManager

from fxfuse._compat.patching import configured, wrapping

_TRACE = frames._FrameExecStrategy(frames._FrameAction.DEFAULT, frames._FrameAction.DEFAULT)


def uncompiled(fn: Any) -> Any:
    """What `torch.compile` was given, if `fn` is its result; else `fn`."""
    while isinstance(fn, eval_frame.OptimizedModule):
        fn = fn._orig_mod
    if isinstance(fn, MethodType):
        return MethodType(uncompiled(fn.__func__), fn.__self__)
    return eval_frame.innermost_fn(fn)


class PrivateCompile:
    """`torch.compile(fn, **keywords)` with state of its own, until `close`."""

    def __init__(self, fn: Any, keywords: dict[str, Any]) -> None:
        self.graphs = 0  # how many the backend has compiled
        self._frames: dict[int, tuple[CodeType, dict[str, Any]]] = {}  # by id: copies of a code are equal
        self._sizes: Any = defaultdict(pgo.CodeState)
        if config.disable or eval_frame._stance.stance != "default":
            raise RuntimeError("torch.compile is turned off, by TORCH_COMPILE_DISABLE or by set_stance")
        top = _with_own_code(uncompiled(fn))
        self.function: Any = torch.compile(top, **keywords)
        if self.function is top:
            raise RuntimeError("torch.compile is turned off, by TORCHDYNAMO_DISABLE or by disable=True")
        cell = dict(zip(self.function.__code__.co_freevars, self.function.__closure__ or ()))["callback"]
        # Dynamo follows this attribute to the backend, which is part of a cache entry's key.
        self._torchdynamo_orig_backend, cell.cell_contents = cell.cell_contents, self
        self._backend: Any = eval_frame.innermost_backend(self)
        self._backend.__class__ = self._equal_only_to_itself(type(self._backend))
        # A frame that reached the recompile limit is never offered to a callback again. Lifting
        # that costs its owner nothing: Dynamo finds the limit again on the next miss.
        for reference in convert_frame.input_codes.seen:
            if (code := reference()) and frames._debug_get_cache_entry_list(code):
                frames.set_code_exec_strategy(code, _TRACE)

    def _equal_only_to_itself(self, base: type[Any]) -> type:
        def count(backend: Any, *args: Any, **kwargs: Any) -> Any:
            compiled = base.__call__(backend, *args, **kwargs)  # which may raise, to have Dynamo trace again
            self.graphs += 1
            return compiled

        members = {"__call__": count, "__eq__": lambda a, b: a is b, "__hash__": object.__hash__}
        return type(base.__name__, (base,), members)

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        """Dynamo's frame callback, which runs on a cache miss."""
        # Dynamo makes this check on the frame above its own, which would now be this one.
        if sys._getframe(1).f_code is decorators._nonrecursive_disable_wrapper_code:
            return ConvertFrameReturn(apply_to_code=False)
        callback, code = self._torchdynamo_orig_backend, frame.f_code
        if trace_rules.check(code):
            return callback(frame, cache_entry, frame_state)
        _, frame_state = self._frames.setdefault(id(code), (code, {}))
        others = sum(entry.backend is not self._backend for entry in frames._debug_get_cache_entry_list(code))
        limit = others + config.accumulated_recompile_limit
        with (
            wrapping(pgo, "get_code_state", lambda _: self._sizes),
            configured(
                config,
                recompile_limit=limit,
                accumulated_recompile_limit=limit,
                fail_on_recompile_limit_hit=True,
                suppress_errors=False,
            ),
        ):
            return callback(frame, cache_entry, frame_state)

    def close(self) -> None:
        with convert_frame.compile_lock:
            for code, _ in self._frames.values():
                self._remove_entries(code)
            self._frames.clear()
            eval_frame.cached_backends.pop(id(self._backend), None)

    def _remove_entries(self, code: CodeType) -> None:
        entries = frames._debug_get_cache_entry_list(code)
        live = [each for each in entries if not isinstance(each.guard_manager, DeletedGuardManagerWrapper)]
        own = [entry for entry in live if entry.backend is self._backend]
        for entry in own:
            manager: Any = entry.guard_manager
            if entry.code in CleanupManager.instance:  # the graphs that Dynamo put in the user's globals
                CleanupManager.instance._remove_id(id(entry.code))
            manager.extra_state.invalidate(entry, _Removed("removed by fxfuse"))
        if len(own) == len(live):
            frames.reset_code(code)
        else:
            frames.set_code_exec_strategy(code, _TRACE)


class _Removed(DeletedGuardManagerWrapper):
    """Marks an emptied cache entry. Dynamo cannot unlink one entry from among others."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        # An entry counts toward the recompile limit only if its matched objects are the frame's.
        self.id_matched_objs: Any = {"<removed>": lambda: _Removed}


def _with_own_code(fn: Any) -> Callable[..., Any]:
    if not callable(fn) or inspect.isclass(fn):
        raise TypeError(f"expected a function or an nn.Module, not {fn!r}")
    if getattr(fn, "_compiled_call_impl", None):  # after `module.compile()`
        fn = fn._call_impl
    if not isinstance(fn, FunctionType) or trace_rules.check(fn):
        fn = wrap_inline(fn)
    copy = FunctionType(fn.__code__.replace(), fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__)
    copy.__kwdefaults__ = fn.__kwdefaults__
    return copy


def keep_version(tensor: torch.Tensor) -> Callable[[], bool]:
    """A function that puts the tensor's version counter back to what it is now, and says if it had moved."""
    if tensor.is_inference():  # these have none
        return lambda: False
    version = tensor._version

    def restore() -> bool:
        moved = tensor._version != version
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
        return moved

    return restore
