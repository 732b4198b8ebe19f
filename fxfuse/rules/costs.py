"""Estimates, in bytes moved, for the rules that don't always pay."""

from __future__ import annotations

import math

from torch import Tensor, fx

from fxfuse._compat.symbolic import size_hint
from fxfuse.rewrite.facts import tensors_in, value_of
from fxfuse.rewrite.site import Site
from fxfuse.rewrite.spelling import has_tag

# What one more eager call costs on a CPU: an estimate, from about 5 µs of dispatch at 20 GB/s.
CPU_CALL_BYTES = 100_000
# These become generated kernels too, although ATen tags them as neither pointwise nor reductions.
_FUSED = {"to", "softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm", "gelu", "silu", "glu"}


def nbytes(x: Tensor) -> float:
    """NaN for a size that depends on data, so that no comparison finds that a rule pays."""
    sizes = map(size_hint, x.shape)
    return x.itemsize * math.prod(math.nan if size is None else size for size in sizes)


def call_bytes(site: Site) -> float:
    """The bytes that could be moved in the time that one more launch takes."""
    return (
        CPU_CALL_BYTES if site.target is None else site.target.gpu.launch_seconds * site.target.gpu.bandwidth
    )


def fuses(site: Site, node: fx.Node) -> bool:
    op = site.facts.op(node)
    tensors = tensors_in(value_of(node))
    if site.target is None or not tensors or tensors[0].device != site.target.device:
        return False
    return op in _FUSED or has_tag(op, "pointwise") or has_tag(op, "reduction")


def feeds_only_kernels(site: Site, node: fx.Node) -> bool:
    """Whether everything that reads this value, perhaps through views, is generated code."""
    storages = site.facts.storages(node)
    views = lambda user: bool(set(site.facts.storages(user)) & set(storages))
    return all(fuses(site, user) or (views(user) and feeds_only_kernels(site, user)) for user in node.users)
