"""Where a replacement with several results can stand, and which layouts its results may keep."""

from collections.abc import Collection
from typing import Any

from torch import fx

from fxfuse._compat.storage import storage_of
from fxfuse.frontend.nodes import run_node, tensors_in, value_of
from fxfuse.frontend.rewrite.facts import SCALARS, Facts, Kind
from fxfuse.frontend.rewrite.guards import Miss
from fxfuse.frontend.rewrite.match import Match, known_equal
from fxfuse.ir.steps import reachable


def late_inputs(match: Match, anchor: fx.Node, facts: Facts) -> list[fx.Node]:
    """The nodes that must move if the replacement is to stand before `anchor`. Raises Miss if one can't."""
    first = min(match.roots)
    late = set(reachable(match.inputs(), lambda node: node.all_input_nodes if node > first else ()))
    if needed := late.intersection(match.roots):
        raise Miss(f"an operand is computed from {min(needed)}, which is one of the pattern's results")
    moved = sorted(node for node in late if node >= anchor)
    for node in moved:
        if facts.info[node].kind is not Kind.PURE and not isinstance(value_of(node), SCALARS):
            raise Miss(f"{node} would have to come before {anchor}, and it {facts.info[node].kind.value}")
    return moved


def restrided(
    root: fx.Node, values: dict[fx.Node, Any], dying: Collection[fx.Node], facts: Facts
) -> dict[fx.Node, Any] | None:
    """`values` gives `root` other strides. Adds those of its views, unless any other node would change.

    Nothing may return `root` or write to it.
    """
    values = dict(values)
    old_memory, new_memory = facts.storage(value_of(root)), storage_of(values[root])
    is_unchanged = lambda new, old: known_equal(new.stride(), old.stride()) and storage_of(new) != new_memory
    pending = set(root.users)
    while pending:
        pending.remove(user := min(pending))
        if user in dying or facts.op(user) in ("size", "sym_size"):
            continue
        if facts.info[user].kind is not Kind.PURE or "::" in facts.op(user):  # a draw follows the layout
            return None
        try:
            value = run_node(user, lambda node: values.get(node, value_of(node)))
        except (RuntimeError, ValueError):  # such as a `view` that no longer fits
            return None
        if old_memory in facts.storages(user):
            values[user] = value
            pending.update(user.users)
        elif not all(map(is_unchanged, tensors_in(value), tensors_in(value_of(user)))):
            return None
    return values
