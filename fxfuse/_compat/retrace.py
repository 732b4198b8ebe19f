"""Has Dynamo trace the current frame again, without taking some calls apart."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any
from unittest import mock

import torch
from torch._dynamo import callback_handler, exc, symbolic_convert
from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable, VariableTracker
from torch._ops import OpOverload

# For a function, or the name of a tensor's method: the parameter that eager takes as a number, and the
# function to trace in the call's place when it is given a tensor.
Forms = Mapping[Callable[..., Any] | str, tuple[str, Callable[..., Any]]]
ENDS_PARTS_WITH_FMA = torch.__version__ >= "2.14"  # 2.12 and 2.13 are unread
_retracing = False


def is_fma(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.name() == "prims::fma"


def retrace_with(forms: Forms) -> None:
    """Raises, to restart Dynamo. It returns if this is the second trace, or if Dynamo isn't tracing."""
    global _retracing
    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    if _retracing or tracer is None:
        return
    patches = contextlib.ExitStack()
    for op, (parameter, form) in forms.items():
        patches.enter_context(_installed(op, _handler(parameter, form, is_method=isinstance(op, str))))

    def undo(_: Any) -> None:
        global _retracing
        _retracing = False
        patches.close()
        callback_handler.remove_end_callback(undo)

    _retracing = True
    callback_handler.register_end_callback(undo)  # which runs however the frame's compile ends
    tracer.speculation_log.clear()  # it lists the calls that were traced, and these will differ
    raise exc.TensorifyScalarRestartAnalysis(restart_reason="fxfuse keeps ops whole")


def _installed(op: Any, handler: Callable[..., Any]) -> Any:
    if not isinstance(op, str):
        return mock.patch.dict(TorchInGraphFunctionVariable._get_handlers(), {op: handler})
    if entry := getattr(TensorVariable, "tp_methods", {}).get(op):  # torch 2.14's table
        return mock.patch.object(entry, "handler", handler)
    return mock.patch.object(TensorVariable, f"method_{op}", handler)


def _handler(parameter: str, form: Callable[..., Any], is_method: bool) -> Callable[..., Any]:
    """Where a handler gives None, Dynamo records the call as it was written."""
    bind = inspect.signature(form).bind

    def handle(receiver: Any, tx: Any, /, *args: Any, **kwargs: Any) -> Any:
        args = (receiver, *args) if is_method else args
        try:
            number = bind(*args, **kwargs).arguments[parameter]
        except TypeError:
            return None
        if not number.is_tensor():
            return None
        return tx.inline_user_function_return(VariableTracker.build(tx, form), list(args), kwargs)

    return handle
