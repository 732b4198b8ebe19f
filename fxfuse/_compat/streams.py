"""Dynamo records `with torch.cuda.stream(...)` only as a note on the nodes inside."""

from __future__ import annotations

from torch import fx
from torch._dynamo.exc import SkipFrame


def skip_if_streams_switch(gm: fx.GraphModule) -> None:
    """Leave the frame to eager. A program runs on one stream, where a wait for another would miss it."""
    graphs = (each.graph for each in gm.modules() if isinstance(each, fx.GraphModule))
    if any("stream" in node.meta.get("custom", {}) for graph in graphs for node in graph.nodes):
        raise SkipFrame("fxfuse does not compile a function that switches streams")
