"""The `on_error` option: a graph that can't be compiled raises, or runs in eager with a warning."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence

from torch import fx

from fxfuse._compat.aot_cache import Boxed
from fxfuse._compat.frames import is_for_dynamo
from fxfuse.options import Options
from fxfuse.runtime.graph import Planned
from fxfuse.runtime.warm import Slot


def planned_or_eager(
    module: fx.GraphModule, name: str, static: Sequence[int], slot: Slot
) -> Callable[[], Boxed]:
    try:
        return Planned(module, name, static, slot.target, slot.options, slot.discard)
    except Exception as error:
        give_up(error, slot.options)
        return lambda: lambda args: module(*args)


def give_up(error: Exception, options: Options) -> None:
    if options.on_error == "raise" or is_for_dynamo(error):
        raise error
    cause = str(error).strip().partition("\n")[0]
    warn_once(
        f"fxfuse runs a graph in eager instead (on_error='raise' shows why): {type(error).__name__}: {cause}"
    )


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=1)
