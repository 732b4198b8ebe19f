"""What torch knows about an op, from its schema and tags."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._ops import OpOverload

aten = torch.ops.aten
# fmt: off
_SIZE_READERS = {aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset, aten._assert_tensor_metadata}
_ALLOCATORS = {aten.empty, aten.empty_like, aten.empty_strided, aten.empty_permuted, aten.new_empty, aten.new_empty_strided}
# fmt: on


def is_aten(op: Any) -> bool:
    return isinstance(op, OpOverload) and op.namespace in ("aten", "prims")


def name_of(op: Any) -> str:
    """Such as "add" for aten.add.Tensor."""
    return getattr(getattr(op, "overloadpacket", op), "__name__", str(op))


def is_random(op: Any) -> bool:
    return isinstance(op, OpOverload) and torch.Tag.nondeterministic_seeded in op.tags


def reads_only_sizes(op: Any) -> bool:
    return getattr(op, "overloadpacket", None) in _SIZE_READERS


def only_allocates(op: Any) -> bool:
    return getattr(op, "overloadpacket", None) in _ALLOCATORS


def launches_nothing(op: Any) -> bool:
    return op is operator.getitem or only_allocates(op) or (isinstance(op, OpOverload) and op.is_view)


def returns_nothing(op: Any) -> bool:
    return isinstance(op, OpOverload) and not op._schema.returns


def is_mutable(op: Any) -> bool:
    return isinstance(op, OpOverload) and op._schema.is_mutable


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    if not is_mutable(op):
        return []
    given = named_arguments(op, args, kwargs)
    return [given.get(arg.name) for arg in op._schema.arguments if arg.alias_info and arg.alias_info.is_write]


def named_arguments(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(op._schema.arguments, args)} | dict(kwargs)


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch._C._is_alias_of(a, b)
