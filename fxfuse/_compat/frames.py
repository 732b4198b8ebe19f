"""The exceptions by which a backend tells Dynamo what to do with a frame."""

from __future__ import annotations

from torch import fx
from torch._dynamo import exc, symbolic_convert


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
        tracer = getattr(symbolic_convert.tls, "current_tx", None)
        return tracer is not None and not (tracer.one_graph or tracer.error_on_graph_break)
    return isinstance(error, exc.TorchDynamoException)
