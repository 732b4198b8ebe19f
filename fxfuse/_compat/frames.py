"""How a backend tells Dynamo what to do with a frame: skip it, or trace it again."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import fx
from torch._dynamo import callback_handler, exc, symbolic_convert
from torch._dynamo.variables import TensorVariable, TorchInGraphFunctionVariable, VariableTracker
from torch._dynamo.variables import torch as torch_variables
from torch.utils._device import _device_constructors

from fxfuse._compat.patching import wrapping

# For a function, or the name of a tensor's method: the parameter that eager takes as a number, and the
# function to trace in the call's place when it is given a tensor.
Forms = Mapping[Callable[..., Any] | str, tuple[str, Callable[..., Any]]]
ENDS_PARTS_WITH_FMA = torch.__version__ >= "2.12"
_RETRACED = "fxfuse_retraced"  # an attribute of the speculation log, which lasts as long as a frame's compile


def skip_if_streams_switch(gm: fx.GraphModule) -> None:
    """Leave the frame to eager. A program runs on one stream, where a wait for another would miss it.

    Dynamo records `with torch.cuda.stream(...)` only as a note on the nodes inside.
    """
    graphs = (each.graph for each in gm.modules() if isinstance(each, fx.GraphModule))
    if any("stream" in node.meta.get("custom", {}) for graph in graphs for node in graph.nodes):
        raise exc.SkipFrame("fxfuse does not compile a function that switches streams")


def is_for_dynamo(error: Exception) -> bool:
    """Whether Dynamo answers it by tracing again, or by compiling the functions that the frame calls."""
    if isinstance(error, exc.exceptions_allowed_to_be_fallback):  # such as an op with no fake kernel
        return (tracer := _tracer()) is not None and not (tracer.one_graph or tracer.error_on_graph_break)
    return isinstance(error, exc.TorchDynamoException)


def _tracer() -> Any:
    return getattr(symbolic_convert.tls, "current_tx", None)


def ignored_default_device(node: fx.Node) -> bool:
    """torch 2.11 traces most factories, such as `arange`, as if `with torch.device(...)` weren't there."""
    if node.target not in _device_constructors() or node.kwargs.get("device") is not None:
        return False
    under_a_mode = _tracer() is not None and bool(_tracer().output.torch_function_mode_stack)
    return under_a_mode and node.target not in torch_variables.get_overridable_functions()


def retrace_with(forms: Forms) -> None:
    """Raises, to restart Dynamo. It returns if this is the second trace, or if Dynamo isn't tracing.

    The second trace also shows every factory to the caller's modes.
    """
    if _tracer() is None or _is_retracing():
        return
    patches = contextlib.ExitStack()
    handlers = dict(TorchInGraphFunctionVariable._get_handlers())
    patches.enter_context(_when_retracing(TorchInGraphFunctionVariable, "_get_handlers", lambda: handlers))
    seen_by_modes = torch_variables.get_overridable_functions() | _device_constructors()
    patches.enter_context(
        _when_retracing(torch_variables, "get_overridable_functions", lambda: seen_by_modes)
    )
    for op, (parameter, form) in forms.items():
        handler = _handler(parameter, form, is_method=isinstance(op, str))
        if not isinstance(op, str):
            handlers[op] = handler
        elif entry := getattr(TensorVariable, "tp_methods", {}).get(op):  # torch 2.14's table
            patches.enter_context(_when_retracing(entry, "handler", handler))
        else:
            patches.enter_context(_when_retracing(TensorVariable, f"method_{op}", handler))

    def undo(_: Any) -> None:
        patches.close()
        # Dynamo is walking the list, and would miss the next callback if this one were taken out of it.
        callback_handler.end_callbacks = [each for each in callback_handler.end_callbacks if each is not undo]

    callback_handler.register_end_callback(undo)  # which runs however the frame's compile ends
    setattr(_tracer().speculation_log, _RETRACED, True)
    _tracer().speculation_log.clear()  # it lists the calls that were traced, and these will differ
    raise exc.TensorifyScalarRestartAnalysis(restart_reason="fxfuse keeps ops whole")


def _is_retracing() -> bool:
    return _tracer() is not None and hasattr(_tracer().speculation_log, _RETRACED)


def _when_retracing(owner: Any, name: str, ours: Callable[..., Any]) -> Any:
    """Dynamo runs its end callbacks only once no thread is compiling, which may be some frames later."""
    choose = lambda theirs, /, *args, **kwargs: (ours if _is_retracing() else theirs)(*args, **kwargs)
    return wrapping(owner, name, choose)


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
