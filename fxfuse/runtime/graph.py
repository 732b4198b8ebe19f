"""Makes an ATen graph callable: one program for each kind of call that turns up."""

from __future__ import annotations

import logging
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fxfuse.codegen.host import write_host
from fxfuse.compiler import Plan, fused_graph, plan
from fxfuse.options import Options
from fxfuse.runtime import platforms
from fxfuse.runtime.replay import replayed
from fxfuse.schedule.facts import Questions
from fxfuse.schedule.launches import Launch
from fxfuse.target import Target

log = logging.getLogger(__name__)
Boxed = Callable[[list[Any]], Any]
MOST_ALIGNMENTS = 4  # patterns of misaligned arguments that get kernels of their own


def compile_graph(
    module: fx.GraphModule, name: str, static: Sequence[int], target: Target | None, options: Options
) -> Boxed:
    variants = _Variants(module, name, target, options)
    run = variants.build(variants.questions.traced_key(), entry=True)
    if options.cudagraphs and target and target.device.type == "cuda":
        written = {value.home for step in variants.graph.steps for value in step.writes}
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
        failed: Mapping[fx.Node, str] = {},
    ) -> None:
        self.module, self.name, self.target, self.options = module, name, target, options
        self.failed = dict(failed)
        self.graph = fused_graph(module, target, options, failed)
        self.questions = Questions.of(self.graph)
        self.functions: dict[tuple[Any, ...], Boxed] = {}
        self.lock = threading.Lock()

    def other(self, key: tuple[Any, ...]) -> Boxed:
        if key not in self.functions:
            with self.lock:
                if key[0] and len({each[0] for each in self.functions}) >= MOST_ALIGNMENTS:
                    key = ((True,) * len(key[0]), *key[1:])
                if key not in self.functions:
                    self.functions[key] = self.build(key, entry=False)
        return self.functions[key]

    def build(self, key: tuple[Any, ...], entry: bool) -> Boxed:
        planned = plan(self.name, self.graph, self.target, self.options, self.questions.facts(key))
        commands = planned.program.commands
        sources = {
            at: planned.kernels[each].source for at, each in enumerate(commands) if isinstance(each, Launch)
        }
        try:
            platform = platforms.load(sources, self.target)
        except platforms.Failed as failure:
            return self.without(planned, failure)
        host = write_host(planned.program, planned.kernels, platform, self.questions if entry else None)
        log.debug("%s\n%s", planned.program, host.text)
        namespace = {**host.namespace, **platform.namespace, "_KEY": key, "_other": self.other}
        exec(compile(host.text, f"<fxfuse {self.name}>", "exec"), namespace)
        return namespace["run"]

    def without(self, planned: Plan, failure: platforms.Failed) -> Boxed:
        """Plan again, with the nodes of the kernels that failed as eager calls."""
        errors = list(dict.fromkeys(failure.errors.values()))
        if self.options.on_error == "raise":
            raise errors[0]
        for error in errors:
            warnings.warn(
                f"fxfuse runs a kernel's ops in eager instead: {error}", RuntimeWarning, stacklevel=1
            )
        nodes = list(self.module.graph.nodes)
        for at in failure.errors:
            launch = planned.program.commands[at]
            assert isinstance(launch, Launch)
            self.failed |= {
                nodes[origin.position]: "its kernel failed to compile" for origin in launch.origins
            }
        retry = _Variants(self.module, self.name, self.target, self.options, self.failed)
        return retry.build(retry.questions.traced_key(), entry=True)
