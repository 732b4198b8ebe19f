"""The driver: every stage by name, in the order in which they run."""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fxfuse._compat import aot
from fxfuse._compat.aot_cache import Deferred, caching
from fxfuse.collection import without_collection
from fxfuse.frontend.capture import capture
from fxfuse.frontend.capture.backward_rules import backward_rules
from fxfuse.frontend.capture.cleanup import clean_up
from fxfuse.frontend.capture.constants import Constants, take_constants
from fxfuse.frontend.capture.decompose import decompose
from fxfuse.frontend.capture.exposure import AS_TRACED, BeforeRules, Unread
from fxfuse.frontend.capture.fallback import guarding_arguments
from fxfuse.frontend.rewrite import rewrite
from fxfuse.frontend.rewrite.definitions import Pass, Rule
from fxfuse.frontend.rewrite.engine import Engine
from fxfuse.frontend.rules import steps_for
from fxfuse.fusion.fuse import fuse
from fxfuse.fusion.half_casts import elide_half_casts
from fxfuse.fusion.peak_memory import reduce_peak_memory
from fxfuse.fusion.split import split_reductions
from fxfuse.fusion.unroll import unroll_packed_sums
from fxfuse.ir.backend import NO_KERNELS, Backend, Boxed
from fxfuse.ir.steps import Graph, leaves
from fxfuse.lower.choice import choose_eager
from fxfuse.lower.copies import adopt_layouts, remove_copies, update_in_place
from fxfuse.lower.flex import UNFUSED, FusedAttention, build_fused, choose_fused
from fxfuse.lower.graph import lower
from fxfuse.lower.write_back import make_writes_real
from fxfuse.options import Options
from fxfuse.runtime.backward import CompiledBackward
from fxfuse.runtime.compiled_graph import CompiledGraph
from fxfuse.runtime.failures import compiled_or_eager, give_up
from fxfuse.runtime.frozen import FrozenCall, result_layouts
from fxfuse.runtime.graph_cache import GraphCacheEntry
from fxfuse.schedule.ceiling import under_ceiling
from fxfuse.schedule.memory import plan_memory
from fxfuse.schedule.order import order_steps
from fxfuse.schedule.plan import Plan
from fxfuse.schedule.program import Program
from fxfuse.schedule.specialization_keys import Key, SpecializationKeys

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Compiler:
    """A graph goes through `rewrite`, `capture`, `fuse` and `specialize`, and then to the runtime."""

    backend: Backend
    options: Options

    def compile(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        """Dynamo's graph, to a function."""
        guarded = guarding_arguments(gm, inputs)
        _, unread = self.rewrite(gm, inputs)
        late = self.backward_engine(gm)
        # The graph now holds all that the other rules did, and they can't be pickled.
        entry = GraphCacheEntry(replace(self, options=replace(self.options, rules=())), context=unread)

        attention: list[FusedAttention] = []

        def compile_graph(module: fx.GraphModule, name: str, static: Sequence[int]) -> Deferred:
            attention.extend(choose_fused(module, self.backend))
            if name == "backward":  # whose kernels are built at its first call, which may never come
                return Deferred(CompiledBackward(module, static, entry))
            constants, static = self.freeze(module, name, static)
            planned = compiled_or_eager(module, name, static, entry)
            if constants:  # these run once, so no kernel would repay its build
                once = CompiledGraph(
                    constants.module, name, (), Compiler(NO_KERNELS, Options()), entry.discard
                )
                planned = FrozenCall(once, planned, constants.sources, result_layouts(constants.module))
            first.append(Deferred(planned))
            return first[-1]

        try:
            with caching(None if self.options.verify or late else entry) as first:
                compiled = capture(gm, inputs, self.backend, self.options, compile_graph, unread, late)
        except Exception as error:
            give_up(error, self.options)
            return gm.forward
        # Only now, as Inductor traces too, and must not see our patches of torch.
        build_fused(attention, lambda error: give_up(error, self.options, UNFUSED))
        for graph in first:
            graph.start()
        return guarded(compiled)

    def rehearse(self, gm: fx.GraphModule, inputs: Sequence[Any], study: aot.Compiler) -> list[str]:
        """Show `study` the ATen graphs for the back end, and build nothing. Gives the rules that fired."""
        fired, unread = self.rewrite(gm, inputs)
        for_cuda = self.backend.like_cuda or not self.backend.generates_kernels
        late = self.backward_engine(gm)
        each_call = lambda module, name, static: study(module, name, self.freeze(module, name, static)[1])
        capture(gm, inputs, self.backend, self.options, each_call, unread, late, planning=for_cuda)
        return fired + late.fired if late else fired

    def compile_aten(self, module: fx.GraphModule, name: str) -> Boxed:
        """A graph that the caller has traced itself, to a function."""
        decompose(module.graph, self.backend)
        clean_up(module.graph)
        return CompiledGraph(module, name, (), self)()

    def rewrite(self, gm: fx.GraphModule, inputs: Sequence[Any]) -> tuple[list[str], Unread]:
        before = BeforeRules(gm.graph)
        fired = rewrite(gm, steps_for(self.options), self.options, self.backend, inputs=inputs)
        return fired, before.unread() if fired else AS_TRACED

    def backward_engine(self, gm: fx.GraphModule, watched: Rule | Pass | None = None) -> Engine | None:
        """For the rules that name a backward op, which must wait until the graph is traced."""
        rules = backward_rules(gm, steps_for(self.options))
        return Engine(rules, self.options, self.backend, watched) if rules else None

    def freeze(
        self, module: fx.GraphModule, name: str, static: Sequence[int]
    ) -> tuple[Constants | None, Sequence[int]]:
        """Take out what needn't be computed on each call. Also gives the arguments that are static then."""
        if not self.options.freeze or name != "inference":
            return None, static
        arguments = lambda: len(module.graph.find_nodes(op="placeholder"))
        own = arguments()
        constants = take_constants(module, static, self.backend, self.options.fusion_threshold)
        return constants, [*static, *range(own, arguments())]

    @without_collection()
    def fuse(self, module: fx.GraphModule, name: str, failed: Mapping[fx.Node, str] = {}) -> Graph:
        """An ATen graph, to kernels and eager calls. `failed` are nodes whose kernel didn't compile."""
        if not failed:  # else this is done already
            make_writes_real(module.graph, name)
            remove_copies(module.graph)
            if not self.backend.generates_kernels:
                adopt_layouts(module.graph)
                update_in_place(module.graph)
        eager = {**choose_eager(module.graph, self.backend, self.options.fusion_threshold), **failed}
        graph = lower(module, name, self.backend, eager)
        log.debug("after lowering:\n%s", graph)
        if self.backend.generates_kernels and self.options.policy is None:  # which has the last word
            graph = under_ceiling(graph, functools.partial(self.fuse_kernels, graph), self.traced_program)
        else:
            graph = self.fuse_kernels(graph)
        log.debug("after fusion:\n%s", graph)
        return graph

    def fuse_kernels(self, graph: Graph, walls: Sequence[int] = ()) -> Graph:
        graph = fuse(graph, self.backend, policy=self.options.policy, walls=walls)
        if (split := split_reductions(unroll_packed_sums(graph), self.backend)) is not graph:
            graph = fuse(split, self.backend, regroup=False, policy=self.options.policy, walls=walls)
        if self.options.fast:
            graph = elide_half_casts(graph)
        return reduce_peak_memory(graph)

    def traced_program(self, graph: Graph) -> Program:
        """For its peak of memory, on calls like the one traced."""
        keys = SpecializationKeys.of(graph, self.backend.needs_alignment)
        return plan_memory(
            graph, order_steps(graph, self.backend, keys.specialization(keys.traced_key())), "reuse"
        )

    @without_collection()
    def specialize(self, graph: Graph, key: Key | None = None) -> Plan:
        """To a program and its kernels' code, for calls with this key: by default, like the one traced."""
        keys = SpecializationKeys.of(graph, self.backend.needs_alignment)
        key = key or keys.traced_key()
        specialization = keys.specialization(key)
        commands = order_steps(graph, self.backend, specialization)
        program = plan_memory(graph, commands, self.options.memory)
        kernels = {
            launch: self.backend.render(launch, program.overwriting(launch), specialization)
            for launch in program.launches.values()
        }
        return Plan(program, kernels, keys, key)


def devices_in(gm: fx.GraphModule, inputs: Sequence[Any]) -> list[torch.device]:
    """Those that the graph's tensors are on, the most used first."""
    traced = leaves([list(inputs), [node.meta.get("example_value") for node in gm.graph.nodes]])
    counts = Counter(each.device for each in traced if isinstance(each, torch.Tensor))
    return [device for device, _ in counts.most_common()]
