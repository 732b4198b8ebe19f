"""`flex_attention`'s two ops, and torch's own fused kernels for them. Nothing else uses Inductor."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._higher_order_ops.flex_attention import flex_attention as FORWARD
from torch._higher_order_ops.flex_attention import flex_attention_backward as BACKWARD

__all__ = ["BACKWARD", "FORWARD"]


def compile_region(module: fx.GraphModule) -> Callable[..., Any]:
    """As torch's `regional_inductor` compiles each region, but with every placeholder kept.

    Call it while Dynamo compiles the frame, which then guards on whatever the kernels assume of the sizes.
    """
    traced = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    with torch.no_grad(), torch._C._DisableAutocast(), fx.traceback.preserve_node_meta(enable=False):
        return torch._inductor.standalone_compile(module, traced, dynamic_shapes="from_tracing_context")
