"""What torch knows about an op, from its schema and tags."""

import functools
import operator
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._ops import OpOverload

aten = torch.ops.aten
_SIZE_READERS = {"sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "_assert_tensor_metadata"}
_ALLOCATORS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_RESIZE_STORAGE = "inductor::resize_storage_bytes_"  # how tracing spells it; its schema shows no write
# The calls of onednn.py. Like ATen's, they have no effect and keep no argument.
_ONEDNN = {
    "mkldnn::_linear_pointwise", "mkldnn::_reorder_linear_weight",
    "mkldnn::_convolution_pointwise", "mkldnn::_reorder_convolution_weight",
}  # fmt: skip


def is_op(x: Any) -> bool:
    return isinstance(x, OpOverload)


def is_fma(op: Any) -> bool:
    return is_op(op) and op.name() == "prims::fma"


def is_aten(op: Any) -> bool:
    return isinstance(op, OpOverload) and (op.namespace in ("aten", "prims") or op.name() in _ONEDNN)


def is_trusted(op: Any) -> bool:
    """Whether its results have the traced sizes, and it keeps no argument, as `set_` does."""
    return is_aten(op) and (op is aten.copy_.default or not is_mutable(op))


def name_of(op: Any) -> str:
    """Such as "add" for aten.add.Tensor."""
    return getattr(getattr(op, "overloadpacket", op), "__name__", str(op))


def is_random(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def reads_only_sizes(op: Any) -> bool:
    return is_aten(op) and name_of(op) in _SIZE_READERS


def only_allocates(op: Any) -> bool:
    return is_aten(op) and name_of(op) in _ALLOCATORS


def launches_nothing(op: Any) -> bool:
    return op is operator.getitem or only_allocates(op) or (isinstance(op, OpOverload) and op.is_view)


def returns_nothing(op: Any) -> bool:
    return isinstance(op, OpOverload) and not op._schema.returns


def is_mutable(op: Any) -> bool:
    return isinstance(op, OpOverload) and (op._schema.is_mutable or op.name() == _RESIZE_STORAGE)


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if not is_mutable(op):
        return []
    if op.name() == _RESIZE_STORAGE:
        return [args[0]]
    given = named_arguments(op, args, kwargs)
    return [given.get(arg.name) for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write]


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(op._schema.arguments, args)} | dict(kwargs)


@functools.cache
def size_parameters(op: Any) -> frozenset[str]:
    """The names of those that take sizes or positions. A schema types them SymInt, and dimensions int."""

    def holds_sizes(kind: Any) -> bool:
        return isinstance(kind, torch.SymIntType) or any(map(holds_sizes, kind.containedTypes()))

    return frozenset(each.name for each in op._schema.arguments if holds_sizes(each.real_type))


def written_placeholders(joint: fx.Graph) -> set[fx.Node]:
    """The arguments that a forward writes to. AOTAutograd does so itself for those with a gradient."""
    outputs = joint.output_node().meta.get("desc", ())
    written = [each.mutated_input for each in outputs if isinstance(each, InputMutationAOTOutput)]
    return {node for node in joint.find_nodes(op="placeholder") if node.meta.get("desc") in written}
