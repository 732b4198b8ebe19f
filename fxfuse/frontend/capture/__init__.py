"""Dynamo's graph to ATen graphs: trace with AOTAutograd, expand what will fuse, clean up, split."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxfuse._compat import aot
from fxfuse._compat.fakes import correcting
from fxfuse._compat.joint import Halves, Joint
from fxfuse.frontend.capture import exposure
from fxfuse.frontend.capture.backward_rules import rewrite_backward
from fxfuse.frontend.capture.cleanup import clean_up
from fxfuse.frontend.capture.custom_ops import keeping_unused_calls, mark_writes
from fxfuse.frontend.capture.decompose import decompose
from fxfuse.frontend.capture.derivatives import BACKWARD_FORMS, divide_products, select_gradients, widen_means
from fxfuse.frontend.capture.dispatch import AS_IN_EAGER, AS_ON_CUDA, LAYOUTS, MISSING_FAKES
from fxfuse.frontend.capture.layouts import match_layouts
from fxfuse.frontend.capture.partition import can_copy, choose_saved
from fxfuse.frontend.capture.strides import with_eager_strides
from fxfuse.frontend.capture.unused import open_regions
from fxfuse.frontend.capture.writes import keep_layouts, order_foreach_writes
from fxfuse.frontend.rewrite.engine import Engine
from fxfuse.ir.backend import Backend
from fxfuse.lower.choice import choose_eager
from fxfuse.options import Options


def capture(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    backend: Backend,
    options: Options,
    compile_graph: aot.Compiler,
    unread: exposure.Unread = exposure.AS_TRACED,
    backward_engine: Engine | None = None,
    planning: bool = False,
) -> Callable[..., Any]:
    """Calls `compile_graph` on the inference graph, or on the forward and then on the backward.

    When `planning`, ops take the form that they would on CUDA. `unread` is for a graph that rules changed.
    `backward_engine` has the rules for the backward.
    """

    def prepare(module: fx.GraphModule) -> None:
        divide_products(module.graph)
        if not planning:
            select_gradients(module.graph)
        if backward_engine:
            rewrite_backward(module, backward_engine)
        if backend.generates_kernels:
            if not planning:
                widen_means(module.graph)
            decompose(module.graph, backend)
        clean_up(module.graph)

    def partition(joint: Joint) -> Halves:
        read = exposure.read_by_backward(joint.module.graph, unread)
        prepare(joint.module)
        copied: set[str] = set()

        def saved(
            graph: fx.Graph, forward: set[fx.Node], backward: set[fx.Node], budgeted: list[fx.Node] | None
        ) -> list[fx.Node]:
            limits = exposure.Limits() if options.fast else exposure.off_limits(graph, joint.returned, read)
            if budgeted is not None:  # torch may recompute anything from what it saves
                exposed = (limits.only_as_copies | limits.partly_read).intersection(budgeted)
                if all(map(can_copy, exposed)):
                    copied.update(node.name for node in exposed)
                    return budgeted
            copied.update(node.name for node in limits.only_as_copies)
            eager = choose_eager(graph, backend, options.fusion_threshold)
            return choose_saved(graph, forward, backward, eager, limits, backend.hardware)

        forward, backward = joint.split(saved)
        exposure.hand_over(forward.graph, backward.graph, joint.returned, copied)
        forward.recompile()
        return forward, backward

    order_foreach_writes(gm)
    keep_layouts(gm)
    mark_writes(gm)
    if not planning:
        match_layouts(gm)
    open_regions(gm)
    forms = AS_IN_EAGER | AS_ON_CUDA if planning else AS_IN_EAGER
    if any(isinstance(each, torch.Tensor) and each.is_meta for each in inputs):
        forms = aot.lost_on_meta() | forms
    with (
        aot.overriding(forms | BACKWARD_FORMS),
        correcting(with_eager_strides, LAYOUTS | MISSING_FAKES),
        keeping_unused_calls(gm),
    ):
        return aot.trace(gm, inputs, prepare, partition, compile_graph)
