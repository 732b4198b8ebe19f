"""What the passes over an ATen graph ask of a node: its traced tensors, its views and its readers."""

import operator
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx

from fxfuse._compat import aten as schemas
from fxfuse.ir.steps import leaves

aten = torch.ops.aten
_VIEWS = {
    aten.view, aten._unsafe_view, aten._reshape_alias, aten.permute, aten.t, aten.transpose, aten.expand,
    aten.slice, aten.select, aten.squeeze, aten.unsqueeze, aten.split, aten.split_with_sizes, aten.unbind,
    aten.unsafe_split, aten.unsafe_split_with_sizes, aten.diagonal, aten.unfold, aten.alias, aten.detach,
    aten.as_strided,
}  # fmt: skip


def nodes_in(tree: Any) -> list[fx.Node]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, fx.Node)]


def producer(node: fx.Node) -> fx.Node:
    """The call that made it: the node itself, unless it picks one of several results."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def is_view(node: fx.Node) -> bool:
    """Whether the node's tensors are only other layouts of its first argument."""
    if node.target is operator.getitem:
        return is_view(producer(node))
    return getattr(node.target, "overloadpacket", None) in _VIEWS


def passes_memory_on(node: fx.Node) -> bool:
    """By its schema. Unlike `is_view`, this includes the views that only eager can make."""
    return schemas.launches_nothing(node.target) and not schemas.only_allocates(node.target)


def base_of(node: fx.Node) -> fx.Node:
    while is_view(node):
        node = node.all_input_nodes[0]
    return node


def users_of(node: fx.Node) -> Iterator[fx.Node]:
    """Those that read its memory, directly or through views."""
    pending = [node]
    while pending:
        for user in pending.pop().users:
            if is_view(user) or user.target is operator.getitem:
                pending.append(user)
            elif tensors_of(user) or not schemas.reads_only_sizes(user.target):
                yield user


def is_only_read(node: fx.Node, writes: Collection[fx.Node] = ()) -> bool:
    """Whether its users look at its elements, and neither keep it nor look past them."""

    def reads(user: fx.Node) -> bool:
        is_pure = schemas.is_aten(user.target) and not schemas.is_mutable(user.target)
        return user in writes or (is_pure and not passes_memory_on(user))

    raw = any("as_strided" in schemas.name_of(user.target) for user in (*node.users, *users_of(node)))
    return not raw and all(map(reads, users_of(node)))


def tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(node.meta.get("val")) if isinstance(leaf, torch.Tensor)]


def operand_tensors(node: fx.Node) -> list[torch.Tensor]:
    return [tensor for source in node.all_input_nodes for tensor in tensors_of(source)]


def has_plain_layout(tensor: torch.Tensor) -> bool:
    """Whether its memory is described by its dtype, sizes and strides alone."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not special
