"""Makes an ATen graph callable: one program for each kind of call that turns up."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fxfuse.codegen.host import Platform, write_host
from fxfuse.compiler import Plan, fused_graph, plan
from fxfuse.ir.steps import Call
from fxfuse.options import Options
from fxfuse.runtime import cuda, platforms
from fxfuse.runtime.replay import replayed
from fxfuse.runtime.tuning import Tuner
from fxfuse.runtime.verify import Verifier
from fxfuse.schedule.facts import Questions
from fxfuse.schedule.launches import Launch
from fxfuse.target import Target

log = logging.getLogger(__name__)
Boxed = Callable[[list[Any]], Any]
Key = tuple[Any, ...]
MOST_ALIGNMENTS = 4  # patterns of misaligned arguments that get kernels of their own


def compile_graph(
    module: fx.GraphModule, name: str, static: Sequence[int], target: Target | None, options: Options
) -> Boxed:
    variants = _Variants(module, name, target, options, {})
    run = variants.entry()
    steps = variants.graph.steps
    # Such a call may give an argument other memory, which a replay wouldn't see.
    moves = any(isinstance(step, Call) and step.mutates and step.origin.op != "copy" for step in steps)
    if options.cudagraphs and target and target.device.type == "cuda" and not moves:
        written = {value.home for step in steps for value in step.writes}
        mutated = [at for at, value in enumerate(variants.graph.inputs) if value in written]
        replay = replayed(run, mutated, static, target.device)
        return lambda args: replay(args)
    return run


class _Variants:
    def __init__(
        self,
        module: fx.GraphModule,
        name: str,
        target: Target | None,
        options: Options,
        failed: Mapping[fx.Node, str],
    ) -> None:
        self.module, self.name, self.target, self.options, self.failed = module, name, target, options, failed
        self.graph = fused_graph(module, target, options, failed)
        self.questions = Questions.of(self.graph)
        self.functions: dict[Key, Boxed] = {}
        self.lock = threading.Lock()

    def entry(self) -> Boxed:
        """The program for calls like the one traced. It hands any other call on."""
        return self.build(self.questions.traced_key(), self.questions)

    def other(self, key: Key) -> Boxed:
        if key not in self.functions:
            with self.lock:
                if key[0] and len({each[0] for each in self.functions}) >= MOST_ALIGNMENTS:
                    key = ((True,) * len(key[0]), *key[1:])
                if key not in self.functions:
                    self.functions[key] = self.build(key, None)
        return self.functions[key]

    def build(self, key: Key, questions: Questions | None) -> Boxed:
        def function(planned: Plan, platform: Platform, watch: Verifier | None = None) -> Boxed:
            host = write_host(planned.program, planned.kernels, platform, questions, watch is not None)
            log.debug("%s\n%s", planned.program, host.text)
            namespace = {
                **host.namespace,
                **platform.namespace,
                "_KEY": key,
                "_other": self.other,
                "_watch": watch,
            }
            exec(compile(host.text, f"<fxfuse {self.name}>", "exec"), namespace)
            return namespace.pop("run")

        planned = plan(self.name, self.graph, self.target, self.options, self.questions.facts(key))
        try:
            platform = self.load(planned)
        except platforms.Failed as failure:
            return self.without(planned, failure)
        run = function(planned, platform)
        if self.options.autotune and platform.by_address:
            assert self.target is not None
            tuner, device = Tuner(planned, self.target), self.target.device

            def tune(args: list[Any]) -> tuple[Any, Boxed]:
                with cuda.on_device(device.index):
                    result = function(planned, tuner.platform())(args)
                return result, function(tuner.tuned(), self.load(tuner.tuned()))

            run = _after_first_call(tune)
        if self.options.verify and planned.kernels:
            usual = run

            def verify(args: list[Any]) -> tuple[Any, Boxed]:
                return function(planned, platform, Verifier(self.module, planned, args, self.options.fast))(
                    args
                ), usual

            run = _after_first_call(verify)
        return run

    def load(self, planned: Plan) -> Platform:
        commands = enumerate(planned.program.commands)
        return platforms.load(
            {at: planned.kernels[each].source for at, each in commands if isinstance(each, Launch)},
            self.target,
        )

    def without(self, planned: Plan, failure: platforms.Failed) -> Boxed:
        """Plan again, with the nodes of the kernels that failed as eager calls."""
        errors = list(dict.fromkeys(failure.errors.values()))
        if self.options.on_error == "raise":
            raise errors[0]
        for message in dict.fromkeys(map(str, errors)):
            warnings.warn(
                f"fxfuse runs a kernel's ops in eager instead: {message}", RuntimeWarning, stacklevel=1
            )
        nodes, failed = list(self.module.graph.nodes), dict(self.failed)
        for launch in (planned.program.commands[at] for at in failure.errors):
            assert isinstance(launch, Launch)
            failed |= {nodes[origin.position]: "its kernel failed to compile" for origin in launch.origins}
        return _Variants(self.module, self.name, self.target, self.options, failed).entry()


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
