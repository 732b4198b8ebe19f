"""Makes an ATen graph callable: one program for each kind of call that turns up."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, Protocol

from torch import fx

from fxfuse.errors import LoadError
from fxfuse.ir.backend import Backend, Boxed, Platform
from fxfuse.ir.expr import in_order, walk
from fxfuse.ir.launches import Launch
from fxfuse.ir.steps import Call, Graph, Kernel
from fxfuse.options import Options
from fxfuse.runtime.host import write_host
from fxfuse.runtime.verify import KernelVerifier
from fxfuse.schedule.plan import Plan
from fxfuse.schedule.specialization_keys import Key, SpecializationKeys

log = logging.getLogger(__name__)
MOST_ALIGNMENTS = 4  # patterns of misaligned arguments that get kernels of their own
_building = threading.Lock()


class Planner(Protocol):
    """The stages that run again when a new kind of call turns up, or a kernel fails. compiler.py has them."""

    @property
    def backend(self) -> Backend: ...

    @property
    def options(self) -> Options: ...

    def fuse(self, module: fx.GraphModule, name: str, failed: Mapping[fx.Node, str]) -> Graph: ...

    def specialize(self, graph: Graph, key: Key | None = None) -> Plan: ...


class CompiledGraph:
    """A graph, planned for calls like the one traced. Calling it builds the kernels, and gives the function.

    Until then it can be pickled. The copy has the ATen graph only as source.
    """

    def __init__(
        self,
        module: fx.GraphModule,
        name: str,
        static: Sequence[int],
        planner: Planner,
        on_failure: Callable[[], None] = lambda: None,
        failed: Mapping[fx.Node, str] = {},
    ) -> None:
        self.module: fx.GraphModule | _Source = module
        self.static, self.planner, self.on_failure, self.failed = static, planner, on_failure, failed
        self.graph = planner.fuse(module, name, failed)
        self.traced = planner.specialize(self.graph)
        self.functions: dict[Key, Boxed] = {}

    def __getstate__(self) -> dict[str, Any]:
        assert isinstance(self.module, fx.GraphModule)
        kernels = [step for step in self.graph.steps if isinstance(step, Kernel)]
        kernels += [member.kernel for launch in self.traced.kernels for member in launch.members]
        exprs = walk(x for kernel in kernels for x in (*kernel.roots, *kernel.axes))
        # Made again in this order, expressions sort as they did, and pickling needs no deep recursion.
        return {"exprs": in_order(exprs), **vars(self), "module": _Source.of(self.module)}

    def __call__(self) -> Boxed:
        run, steps = self.entry(), self.graph.steps
        # Such a call may give an argument other memory, which a replay wouldn't see.
        moves = any(isinstance(step, Call) and step.mutates and step.origin.op != "copy" for step in steps)
        if not self.planner.options.cudagraphs or moves:
            return run
        written = {value.storage for step in steps for value in step.writes}
        mutated = [at for at, value in enumerate(self.graph.inputs) if value in written]
        return self.planner.backend.replayed(run, mutated, self.static)

    def entry(self) -> Boxed:
        """The program for calls like the one traced. It hands any other call on."""
        return self.build(self.traced, self.traced.specialization_keys)

    def other(self, key: Key) -> Boxed:
        if key not in self.functions:
            with _building:
                if key[0] and len({each[0] for each in self.functions}) >= MOST_ALIGNMENTS:
                    key = ((True,) * len(key[0]), *key[1:])
                if key not in self.functions:
                    self.functions[key] = self.build(self.planner.specialize(self.graph, key), None)
        return self.functions[key]

    def build(self, planned: Plan, specialization_keys: SpecializationKeys | None) -> Boxed:
        def function(planned: Plan, platform: Platform, watch: KernelVerifier | None = None) -> Boxed:
            is_watched = watch is not None
            host = write_host(planned.program, planned.kernels, platform, specialization_keys, is_watched)
            log.debug("%s\n%s", planned.program, host.text)
            own = {"_KEY": planned.key, "_other": self.other, "_watch": watch}
            namespace = {**host.namespace, **platform.namespace, **own}
            exec(compile(host.text, f"<fxfuse {self.graph.name}>", "exec"), namespace)
            return namespace.pop("run")

        try:
            platform = self.load(planned)
        except LoadError as failure:
            return self.without(planned, failure)
        run = function(planned, platform)
        backend, program = self.planner.backend, planned.program
        render = lambda launch: backend.render(launch, program.overwriting(launch), planned.specialization)
        if self.planner.options.autotune and (tuner := backend.tuner(program.launches, render)):

            def tune(args: list[Any]) -> tuple[Any, Boxed]:
                result = function(planned, tuner.platform())(args)
                tuned = replace(planned, kernels=tuner.winners)
                return result, function(tuned, self.load(tuned))

            run = _after_first_call(tune)
        if self.planner.options.verify and planned.kernels:
            assert isinstance(self.module, fx.GraphModule)
            usual, module = run, self.module

            def verify(args: list[Any]) -> tuple[Any, Boxed]:
                verifier = KernelVerifier(module, planned, args, self.planner.options.fast)
                return function(planned, platform, verifier)(args), usual

            run = _after_first_call(verify)
        return run

    def load(self, planned: Plan) -> Platform:
        launches = planned.program.launches
        return self.planner.backend.load({at: planned.kernels[launch] for at, launch in launches.items()})

    def without(self, planned: Plan, failure: LoadError) -> Boxed:
        """Plan again, with the nodes of the kernels that failed as eager calls."""
        self.on_failure()
        errors = list(dict.fromkeys(failure.errors.values()))
        if self.planner.options.on_error == "raise":
            raise errors[0]
        for cause in dict.fromkeys(map(str, errors)):
            message = f"fxfuse runs a kernel's ops in eager instead: {cause}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        if isinstance(self.module, _Source):
            return self.module.function()
        nodes, failed = list(self.module.graph.nodes), dict(self.failed)
        for launch in (planned.program.commands[at] for at in failure.errors):
            assert isinstance(launch, Launch)
            failed |= {nodes[origin.position]: "its kernel failed to compile" for origin in launch.origins}
        again = CompiledGraph(self.module, self.graph.name, self.static, self.planner, failed=failed)
        return again.entry()


@dataclass(frozen=True)
class _Source:
    """An ATen graph that can no longer be planned, but can still be run in eager."""

    text: str
    names: dict[str, Any]
    constants: dict[str, Any]

    @staticmethod
    def of(module: fx.GraphModule) -> _Source:
        code = module.graph.python_code("self")
        attributes = module.graph.find_nodes(op="get_attr")
        constants = {node.target: getattr(module, node.target) for node in attributes}
        return _Source(code.src, {k: v for k, v in code.globals.items() if k in code.src}, constants)

    def function(self) -> Boxed:
        exec(self.text, names := dict(self.names))
        return lambda args: names["forward"](SimpleNamespace(**self.constants), *args)


def _after_first_call(first: Callable[[list[Any]], tuple[Any, Boxed]]) -> Boxed:
    """`first` serves one call, and gives the function that serves the rest."""
    later: Boxed | None = None

    def run(args: list[Any]) -> Any:
        nonlocal later
        if later:
            return later(args)
        result, later = first(args)
        return result

    return run
