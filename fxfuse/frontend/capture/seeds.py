"""Under numerics="fast", one eager draw gives every random op of a graph its seed."""

from __future__ import annotations

import torch
from torch import fx

from fxfuse.lower.choice import tensors_of

aten = torch.ops.aten


class Seeds:
    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.taken: list[fx.Node] = []

    def take(self, node: fx.Node) -> fx.Node:
        """A 0-d int64 tensor, which `draw` connects to its source."""
        with self.graph.inserting_before(node):
            seed = self.graph.call_function(aten.select.int, (None, 0, len(self.taken)))
        seed.meta = {"val": tensors_of(node)[0].new_empty((), dtype=torch.int64), "tensor_meta": None}
        self.taken.append(seed)
        return seed

    def draw(self) -> None:
        if not any(seed.users for seed in self.taken):
            for seed in self.taken:
                self.graph.erase_node(seed)
            return
        traced = self.taken[0].meta["val"].new_empty(len(self.taken))
        arguments = (-(2**63), 2**63 - 1, [len(self.taken)]), {"dtype": torch.int64, "device": traced.device}
        with self.graph.inserting_before(self.taken[0]):
            source = self.graph.call_function(aten.randint.low, *arguments)
        source.meta = {"val": traced, "tensor_meta": None}
        for position, seed in enumerate(self.taken):
            seed.update_arg(0, source)
            seed.meta["val"] = traced[position]
