"""Marks by which a write stays a write although tracing makes every op functional.

`place = remember(x)` stands for the memory that x is in. `write_back(place, x)` puts x's later value there.
Both do nothing until `make_writes_real` turns them into a copy.
`fence(x)` counts as a custom op, so no read crosses it. It follows a write that another tensor may show.
"""

import torch
from torch import fx

from fxfuse._compat.custom_ops import is_users
from fxfuse._compat.joint import is_in_backward
from fxfuse.lower.nodes import base_of, users_of

aten = torch.ops.aten
EARLY = "fxfuse_early"  # in the meta of a copy that a mark became: the graph goes on after it

_library = torch.library.Library("fxfuse", "FRAGMENT")
for _schema, _kernel in {
    "remember(Tensor x) -> Tensor": lambda x: x.new_empty(0),
    "write_back(Tensor place, Tensor x) -> ()": lambda place, x: None,
    "fence(Tensor x) -> ()": lambda x: None,
}.items():
    _library.impl(_library.define(_schema), _kernel, "CompositeExplicitAutograd")
REMEMBER = torch.ops.fxfuse.remember.default
WRITE_BACK = fx.node.has_side_effect(torch.ops.fxfuse.write_back.default)
FENCE = fx.node.has_side_effect(torch.ops.fxfuse.fence.default)


def make_writes_real(graph: fx.Graph, name: str) -> None:
    if name == "backward":
        _drop_forward_effects(graph)
        return
    marks = graph.find_nodes(op="call_function", target=WRITE_BACK)
    places = graph.find_nodes(op="call_function", target=REMEMBER)
    holders = {place: place.all_input_nodes[0] for place in places}
    for mark in marks:
        place, new = mark.all_input_nodes
        if _can_overwrite(old := holders[place], new, mark):
            holders[place] = _write(old, new, mark, is_returned=name == "inference")
        graph.erase_node(mark)
    for place in places:
        graph.erase_node(place)


def _drop_forward_effects(graph: fx.Graph) -> None:
    """The partitioner repeats a mark, or an unused custom op, in the backward if its operands are there."""
    marks = WRITE_BACK, FENCE
    kept_for_effect = lambda node: node.target in marks or (is_users(node.target) and not node.users)
    is_repeated = lambda node: kept_for_effect(node) and not is_in_backward(node)
    if any(map(is_repeated, graph.nodes)):
        graph.eliminate_dead_code(lambda node: node.is_impure() and not is_repeated(node))


def _is_final_write(node: fx.Node, argument: fx.Node) -> bool:
    return node.target is aten.copy_.default and node.args[0] is argument


def _can_overwrite(old: fx.Node, new: fx.Node, mark: fx.Node) -> bool:
    readers = (user for user in users_of(base_of(old)) if not _is_final_write(user, old))
    return old is not new and not any(reader > mark for reader in readers)


def _write(old: fx.Node, new: fx.Node, mark: fx.Node, is_returned: bool) -> fx.Node:
    """Later nodes read the new value from the old one's memory, as in eager."""
    with mark.graph.inserting_before(mark):
        write = mark.graph.call_function(aten.copy_.default, (old, new))
    write.meta = mark.meta | {"val": old.meta["val"], EARLY: True}
    first = old
    while first.target is aten.copy_.default:
        first = first.all_input_nodes[0]
    # AOTAutograd returns a written argument by itself, and what the backward saves must be its own.
    is_returned &= base_of(first).op != "placeholder"
    for user in [user for user in new.users if user > mark]:
        if _is_final_write(user, first):
            user.replace_all_uses_with(write)
            mark.graph.erase_node(user)
        elif user.op != "output" or is_returned:
            user.replace_input_with(new, write)
    return write
