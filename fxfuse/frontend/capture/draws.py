"""Which draws of eager's random stream can join kernels, and what the backward keeps of them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import aten as schemas
from fxfuse._compat import joint
from fxfuse._compat.rewriting import is_dense
from fxfuse.frontend.decompositions.dropout import compact_bernoulli, cuda_dropout
from fxfuse.ir.backend import Backend
from fxfuse.ir.dtypes import HALVES
from fxfuse.ir.philox import WORDS
from fxfuse.ir.sizes import known_factor
from fxfuse.ir.symbolic import to_size
from fxfuse.lower.choice import GENERATED
from fxfuse.lower.dropout import PHILOX_KEY, VECTOR_BYTES
from fxfuse.lower.nodes import base_of, has_plain_layout, passes_memory_on, producer
from fxfuse.lower.table import LOWERINGS

aten = torch.ops.aten


def draw_decomposition(node: fx.Node, backend: Backend) -> Callable[..., Any] | None:
    """For a mask that eager can draw ahead, or that a kernel can compute bit for bit."""
    if node.target is aten.bernoulli.p:
        return compact_bernoulli
    if node.target is not aten.native_dropout.default:
        return None
    given = schemas.named_arguments(aten.native_dropout.default, node.args, node.kwargs)
    x, p = given["input"].meta["val"], given["p"]
    drops_some = given["train"] is not False and isinstance(p, float) and 0 < p < 1
    if not (drops_some and x.device == backend.device and _is_allocated_here(given["input"])):
        return None
    width = _vector_width(x)
    threads = width and backend.dropout_threads(x.dtype, width)
    return functools.partial(cuda_dropout, width, threads) if threads else None


def _is_allocated_here(node: fx.Node) -> bool:
    """Eager's mask depends on its operand's address, which for an argument may differ from call to call."""
    maker = producer(base_of(node))
    return (schemas.is_trusted(maker.target) or maker.target in LOWERINGS) and not (
        passes_memory_on(maker) or schemas.is_mutable(maker.target)
    )


def _vector_width(x: Tensor) -> int:
    """As `get_vector_size` in Dropout.cu, if that is sure to be a whole counter's words or more. Else 0."""
    if not (has_plain_layout(x) and x.dtype in (*HALVES, torch.float32) and is_dense(x)):
        return 0
    sizes = to_size(x.numel()), to_size(x.storage_offset())
    divides = lambda width: all(known_factor(size) % width == 0 for size in sizes)
    if divides(widest := VECTOR_BYTES // x.dtype.itemsize):
        return widest
    return WORDS if divides(WORDS) and all(isinstance(size, int) for size in sizes) else 0


def skip_allocations_before_draws(graph: fx.Graph) -> None:
    """`empty_like(x).bernoulli_()` is traced as a copy onto the allocation, so its mask seems to need x."""
    for copy in graph.find_nodes(op="call_function", target=aten.copy.default):
        old, new = copy.args[:2]
        is_drawn = isinstance(new, fx.Node) and base_of(new).target is aten.bernoulli.p
        if is_drawn and schemas.only_allocates(old.target) and _form(old) == _form(new):
            copy.target, copy.args, copy.kwargs = aten.clone.default, (new,), {}
            copy.meta[GENERATED] = True  # so that it keeps its layout


def _form(node: fx.Node) -> tuple[Any, ...]:
    traced = node.meta["val"]
    return traced.dtype, traced.device, *map(to_size, traced.shape)


def keep_keys(graph: fx.Graph) -> None:
    """The backward computes a mask again from its key, so a checkpoint needs no state of the generator."""
    for key in graph.find_nodes(op="call_function", target=PHILOX_KEY):
        joint.never_recompute(key)
