"""For each op, which dim of its operands a dim of its result comes from, position for position."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxfuse.frontend.nodes import is_tensor, tensors_in, value_of
from fxfuse.frontend.rewrite.canonicalize import has_tag
from fxfuse.frontend.rewrite.facts import Facts
from fxfuse.lower.nodes import nodes_in

RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
INDEXING = ("getitem", "select", "narrow")
ATTENTION = "scaled_dot_product_attention"
Size = int | torch.SymInt
Form = dict[Any, Any]  # a call's arguments by name
Sources = list[tuple[fx.Node, int]]  # empty if positions along that dim depend on each other
Tracer = Callable[[Form, Tensor, int], Sources]  # takes the result, and one of its dims
_TRACERS: dict[str, Tracer] = {}


def same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal in every call."""
    return statically_known_true(a == b)


def source_dims(facts: Facts, node: fx.Node, dim: int, period: Size) -> dict[fx.Node, int]:
    """The operands that can be cut so as to cut the result along `dim`. The others are needed whole.

    The cut repeats every `period` positions: a dim of tokens may be merged with the batch's.
    """
    op, form, result = facts.op(node), facts.forms(node)[0], tensors_in(value_of(node))[0]
    if 0 in form and op in ("linear", "addmm", ATTENTION):  # a deprecated form, whose arguments have no names
        return {}
    if op in RESHAPES:
        sources = _reshape(form, result, dim, period)
    elif op in INDEXING:
        sources = _indexed(facts, node, dim)
    elif op in _TRACERS:
        sources = _TRACERS[op](form, result, dim)
    elif has_tag(op, "pointwise") and not has_tag(op, "reduction"):  # `max` is both
        sources = _elementwise(form, result, dim)
    else:
        sources = []
    # An operand that has two roles, as in `x @ x`, would have to be cut in only one of them.
    uses = Counter(nodes_in((node.args, node.kwargs)))
    return dict(sources) if all(uses[x] == count for (x, _), count in Counter(sources).items()) else {}


def index_items(facts: Facts, node: fx.Node) -> list[tuple[Any, int]] | None:
    """For each dim of the operand, its int or slice and the result's dim there. None for other indexing."""
    op, form = facts.op(node), facts.forms(node)[0]
    if op not in INDEXING or not node.args or not is_tensor(node.args[0]):
        return None
    rank, whole = value_of(node.args[0]).dim(), slice(None)
    items: list[Any]
    if op == "getitem":
        items = list(node.args[1]) if isinstance(node.args[1], tuple) else [node.args[1]]
    elif not all(type(form.get(name, 0)) is int for name in ("dim", "index", "start", "length")) or not rank:
        return None
    elif op == "select":
        items = [*[whole] * (form["dim"] % rank), form["index"]]
    else:
        start, stop = form["start"], form["start"] + form["length"]
        items = [*[whole] * (form["dim"] % rank), slice(start, None if start < stop == 0 else stop)]
    if not all(x is None or x is ... or type(x) in (int, slice) for x in items) or items.count(...) > 1:
        return None
    at = items.index(...) if ... in items else len(items)
    items[at : at + 1] = [whole] * (rank - sum(type(x) in (int, slice) for x in items))
    found, place = [], 0
    for item in items:
        if item is not None:
            found.append((item, place))
        place += type(item) is not int
    return found


def _indexed(facts: Facts, node: fx.Node, dim: int) -> Sources:
    operand: Any = node.args[0]
    if not is_tensor(operand):  # one of the results of a split
        return [(operand, dim)]
    whole = (slice(None), slice(0, None))
    items = enumerate(index_items(facts, node) or ())
    return [(operand, source) for source, (item, place) in items if place == dim and item in whole]


def _reshape(form: Form, result: Tensor, dim: int, period: Size) -> Sources:
    """The dim that has as many elements after it, and holds whole periods."""
    if "self" not in form or "dtype" in form:
        return []
    shape, after = value_of(form["self"]).shape, math.prod(result.shape[dim + 1 :])
    fits = lambda each: same(math.prod(shape[each + 1 :]), after) and same(shape[each] % period, 0)
    return [(form["self"], each) for each in range(len(shape)) if fits(each)]


def _traces(*ops: str) -> Callable[[Tracer], Tracer]:
    def register(tracer: Tracer) -> Tracer:
        _TRACERS.update(dict.fromkeys(ops, tracer))
        return tracer

    return register


def _broadcast(operands: Any, result: Tensor, dim: int) -> Sources:
    """Those that aren't broadcast along the dim."""
    tensors = filter(is_tensor, nodes_in(operands))
    aligned = [(x, dim - result.dim() + value_of(x).dim()) for x in tensors]
    return [(x, own) for x, own in aligned if own >= 0 and not same(value_of(x).shape[own], 1)]


def _dims(given: Any, rank: int) -> list[int]:
    """No dim, or an empty list of them, stands for all."""
    listed = list(given) if isinstance(given, list | tuple) else [given]
    is_explicit = listed and all(type(each) is int for each in listed)
    return [each % rank for each in listed] if is_explicit else list(range(rank))


@_traces("hardswish", "log_sigmoid", "logsigmoid", "softsign")  # which lack ATen's tag
def _elementwise(form: Form, result: Tensor, dim: int) -> Sources:
    return _broadcast(list(form.values()), result, dim)


@_traces("to", "contiguous", "detach", "dropout")
def _first_operand(form: Form, result: Tensor, dim: int) -> Sources:
    return [(next(x for name, x in form.items() if name in ("self", 0)), dim)]


@_traces("softmax", "log_softmax", "cumsum", "glu", "chunk", "split", "split_with_sizes")
def _along_a_dim(form: Form, result: Tensor, dim: int) -> Sources:
    return [] if dim in _dims(form.get("dim"), result.dim()) else _first_operand(form, result, dim)


@_traces("cat")
def _cat(form: Form, result: Tensor, dim: int) -> Sources:
    parts = form.get("tensors")
    if not isinstance(parts, list | tuple) or dim in _dims(form["dim"], result.dim()):
        return []
    return [(x, dim) for x in parts if value_of(x).dim() == result.dim()]


@_traces("stack")
def _stack(form: Form, result: Tensor, dim: int) -> Sources:
    parts, new = form.get("tensors"), _dims(form.get("dim"), result.dim())
    if not isinstance(parts, list | tuple) or dim in new:
        return []
    return [(x, dim - (dim > new[0])) for x in parts]


@_traces("layer_norm", "rms_norm")
def _norm(form: Form, result: Tensor, dim: int) -> Sources:
    normalized = fx.map_arg(form.get("normalized_shape"), value_of)
    is_outside = isinstance(normalized, list | tuple) and dim < result.dim() - len(normalized)
    return _first_operand(form, result, dim) if is_outside else []


@_traces("sum", "mean", "amax", "amin", "var", "std", "logsumexp", "linalg_vector_norm")
def _reduction(form: Form, result: Tensor, dim: int) -> Sources:
    if "self" not in form or "dim" not in form:
        return []
    rank = value_of(form["self"]).dim()
    reduced = _dims(form["dim"], rank)
    kept = [each for each in range(rank) if rank == result.dim() or each not in reduced]
    return [(form["self"], each) for each in kept[dim : dim + 1] if each not in reduced]


@_traces("transpose")
def _transpose(form: Form, result: Tensor, dim: int) -> Sources:
    if not all(type(form.get(name)) is int for name in ("dim0", "dim1")):
        return []
    a, b = _dims([form["dim0"], form["dim1"]], result.dim())
    return [(form["self"], b if dim == a else a if dim == b else dim)]


@_traces("permute")
def _permute(form: Form, result: Tensor, dim: int) -> Sources:
    order: Any = form.get("dims")
    is_known = isinstance(order, list | tuple) and type(order[dim]) is int
    return [(form["self"], order[dim] % result.dim())] if is_known else []


@_traces("linear")
def _linear(form: Form, result: Tensor, dim: int) -> Sources:
    if value_of(form["weight"]).dim() != 2:
        return []
    factor = (form["weight"], 0) if dim == result.dim() - 1 else (form["self"], dim)
    return [factor, *_broadcast([form["bias"]], result, dim)]


@_traces("matmul")
def _matmul(form: Form, result: Tensor, dim: int) -> Sources:
    left, right = form.get("self"), form.get("other")
    if not all(is_tensor(x) and value_of(x).dim() > 1 for x in (left, right)):
        return []
    factors = {1: [right], 2: [left]}.get(result.dim() - dim, [left, right])
    return _broadcast(factors, result, dim)


@_traces("addmm")
def _addmm(form: Form, result: Tensor, dim: int) -> Sources:
    return _broadcast([form["self"], form["other" if dim else "mat1"]], result, dim)


@_traces(ATTENTION)
def _queries(form: Form, result: Tensor, dim: int) -> Sources:
    return _broadcast([form["query"], form["attn_mask"]], result, dim) if dim == result.dim() - 2 else []
