"""Makes a backward callable: one graph for each set of outputs that turns up with no gradient."""

from __future__ import annotations

import secrets
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from fxfuse._compat import joint
from fxfuse._compat.autograd_function import mark_stand_in
from fxfuse._compat.autograd_nodes import is_tangent
from fxfuse._compat.graph_pickle import FrozenGraph
from fxfuse._compat.storage import real_tensors
from fxfuse.frontend.capture.unused import Pruned, copy_of, remove_gates, without_tangents
from fxfuse.ir.backend import Boxed
from fxfuse.ir.steps import leaves
from fxfuse.lower.graph import PRIVATE
from fxfuse.runtime.failures import compiled_or_eager
from fxfuse.runtime.graph_cache import GraphCacheEntry, dumps, loads

_planning = threading.Lock()


class CompiledBackward:
    """As `CompiledGraph`. Only the graph for calls that have every gradient is planned at once."""

    def __init__(self, module: fx.GraphModule, static: Sequence[int], entry: GraphCacheEntry) -> None:
        arguments, output = module.graph.find_nodes(op="placeholder"), module.graph.output_node()
        # A saved copy of a parameter has its name, but another address on each call.
        self.static = [at for at in static if not arguments[at].meta.get(PRIVATE)]
        self.entry = entry
        self.tangents = [at for at, node in enumerate(arguments) if is_tangent(node)]
        self.no_gradients = None if joint.parts_of_subclasses(output) else (None,) * len(leaves(output.args))
        may_be_pruned = len(self.tangents) > 1 or self.no_gradients is None
        self.module: fx.GraphModule | bytes | None = copy_of(module) if may_be_pruned else None
        self.name_in_cache: str | None = None
        remove_gates(module.graph)
        self.whole = _Variant(module, self.static, entry, pruned=None)

    def __getstate__(self) -> dict[str, Any]:
        assert not isinstance(self.module, bytes)
        frozen = self.module and dumps(FrozenGraph(self.module))
        self.name_in_cache = secrets.token_hex()  # a pruned graph fits only the forward that it came with
        return vars(self) | {"module": frozen}

    def __call__(self) -> Boxed:
        functions: dict[tuple[int, ...], Boxed] = {}
        tangents = self.tangents

        def run(args: list[Any]) -> Any:
            missing: tuple[int, ...] = ()
            for at in tangents:
                if args[at] is None:
                    missing += (at,)
            if missing not in functions:
                with _planning:
                    functions[missing] = functions.get(missing) or self.function_for(missing)
            return functions[missing](args)

        return run

    def function_for(self, missing: tuple[int, ...]) -> Boxed:
        if not missing:
            return self.whole.function()
        if len(missing) == len(self.tangents) and self.no_gradients is not None:
            return lambda args: self.no_gradients
        entry = GraphCacheEntry(self.entry.planner)
        variant = self.name_in_cache and entry.find(f"{self.name_in_cache} without {missing}")
        if not variant:
            variant = self.pruned(missing, entry)
            if self.name_in_cache:
                entry.keep(variant)
        return variant.function()

    def pruned(self, missing: tuple[int, ...], entry: GraphCacheEntry) -> _Variant:
        assert self.module is not None
        with real_tensors():
            module = loads(self.module).thawed() if isinstance(self.module, bytes) else self.module
            pruned = without_tangents(module, missing)
            static = [new for new, old in enumerate(pruned.arguments) if old in self.static]
            return _Variant(pruned.module, static, entry, pruned)


class _Variant:
    """A planned backward: the whole graph, or else the one that is `pruned`."""

    def __init__(
        self, module: fx.GraphModule, static: Sequence[int], entry: GraphCacheEntry, pruned: Pruned | None
    ) -> None:
        taken = module.graph.find_nodes(op="placeholder")
        self.written = [taken.index(node) for node in joint.written_in_backward(module.graph)]
        self.arguments = pruned.arguments if pruned else None  # None if it takes all of a call's
        self.stand_ins = pruned.stand_ins if pruned else ()
        self.planned = compiled_or_eager(module, "backward", static, entry)

    def function(self) -> Boxed:
        compiled = self.planned()
        if self.arguments is None and not self.written:
            return compiled

        def run(args: list[Any]) -> Any:
            if self.arguments is not None:
                args[:] = [args[at] for at in self.arguments]
            # Autograd doesn't see a kernel's write, and another node may have saved the tensor.
            for at in self.written:
                torch.autograd.graph.increment_version(args[at])
            results = compiled(args)
            for at in self.stand_ins:
                mark_stand_in(results[at])
            return results

        return run
