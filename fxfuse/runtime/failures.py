"""The `on_error` option: a graph that can't be compiled raises, or runs in eager with a warning."""

from collections.abc import Callable, Sequence

from torch import fx

from fxfuse._compat.frames import is_for_dynamo
from fxfuse.errors import warn_once
from fxfuse.ir.backend import Boxed
from fxfuse.options import Options
from fxfuse.runtime.compiled_graph import CompiledGraph
from fxfuse.runtime.graph_cache import GraphCacheEntry


def compiled_or_eager(
    module: fx.GraphModule, name: str, static: Sequence[int], entry: GraphCacheEntry
) -> Callable[[], Boxed]:
    try:
        return CompiledGraph(module, name, static, entry.planner, entry.discard)
    except Exception as error:
        give_up(error, entry.planner.options)
        return lambda: lambda args: module(*args)


def give_up(error: Exception, options: Options, what: str = "a graph") -> None:
    if options.on_error == "raise" or is_for_dynamo(error):
        raise error
    cause = f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]
    warn_once(f"fxfuse runs {what} in eager instead (on_error='raise' shows why): {cause}")
