"""Sizes, and a forecast of what will fuse, for the rules that don't always pay. Costs are `Hardware`'s."""

import math

from torch import Tensor, fx

from fxfuse.frontend.nodes import tensors_in, value_of
from fxfuse.frontend.rewrite.canonicalize import has_tag
from fxfuse.frontend.rewrite.site import Site
from fxfuse.ir.symbolic import traced_value

# Rules run before tracing, so the lowerings can't say which of torch's composite ops will fuse. These do,
# although ATen tags them as neither pointwise nor reductions.
COMPOSITES = {"to", "softmax", "log_softmax", "layer_norm", "rms_norm", "group_norm", "gelu", "silu", "glu"}
COMPOSITES |= {"cross_entropy"}


def nbytes(x: Tensor) -> float:
    """NaN for a size that depends on data, so that no comparison finds that a rule pays."""
    sizes = map(traced_value, x.shape)
    return x.itemsize * math.prod(math.nan if size is None else size for size in sizes)


def fuses(site: Site, node: fx.Node) -> bool:
    op = site.facts.op(node)
    tensors = tensors_in(value_of(node))
    if not (tensors and site.backend.fuses_on(tensors[0].device)):
        return False
    return op in COMPOSITES or has_tag(op, "pointwise") or has_tag(op, "reduction")


def feeds_only_kernels(site: Site, node: fx.Node) -> bool:
    """Whether everything that reads this value, perhaps through views, is generated code."""
    storages = site.facts.storages(node)
    views = lambda user: bool(set(site.facts.storages(user)) & set(storages))
    return all(fuses(site, user) or (views(user) and feeds_only_kernels(site, user)) for user in node.users)
