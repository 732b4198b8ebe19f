"""The process in which benchmarks/startup.py times each compiler. It mocks an H100 for good."""

from __future__ import annotations

import contextlib
import gc
import resource
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.cases import CASES, Case
from benchmarks.inductor_plan import built_kernels, compile_to_source, tracing
from benchmarks.mock_h100 import mock_h100
from benchmarks.models import Model
from benchmarks.workers import serve
from fxfuse.tools.compare.caches import caches_in

aten = torch.ops.aten
WARM_UP = "bias_gelu_train@small"


def _clock() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class Times(Counter):
    @contextlib.contextmanager
    def of(self, stage: str) -> Iterator[None]:
        start = _clock()
        try:
            yield
        finally:
            self[stage] += _clock() - start

    def counting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.update(kernels=1) or function(*args, **kwargs)

    def compile(self, case: Case, backend: Callable[..., Any]) -> None:
        with tracing(case, self.of("backend")(backend)) as trace, self.of("all"):
            trace()

    def stages(self) -> dict[str, float]:
        traced = self["backend"] - self["planning"] - self["building"]
        plain = {key: self[key] for key in ("all", "planning", "building", "kernels")}
        return plain | {"dynamo": self["all"] - self["backend"], "tracing": traced}


def fxfuse(case: Case) -> Times:
    times, graphs = Times(), []

    def backend(gm: fx.GraphModule, inputs: list[Any]) -> None:
        from fxfuse import backend, compiler
        from fxfuse.backends.triton import platforms, triton_compiler
        from fxfuse.backends.triton.launch import cuda
        from fxfuse.runtime.compiled_graph import CompiledGraph

        launcher = SimpleNamespace(direct=None, spell=lambda name, *args: f"{name}({', '.join(args[2])})")
        with (
            mock.patch.object(compiler.Deferred, "__init__", lambda self, _: graphs.append(self)),
            mock.patch.object(CompiledGraph, "__init__", times.of("planning")(CompiledGraph.__init__)),
            mock.patch.object(platforms, "build", times.of("building")(platforms.build)),
            mock.patch.object(
                triton_compiler, "compile_kernel", times.counting(triton_compiler.compile_kernel)
            ),
            mock.patch.object(cuda, "launcher", lambda *_: launcher),
            mock.patch.object(backend, "needs_eager", lambda *_: False),  # it would, for fake tensors
        ):
            backend.backend(gm, inputs, options={"on_error": "raise"})
            for each in graphs:
                if isinstance(each.make, compiler.CompiledBackward):
                    each.make.whole.function()  # as its first call would

    times.compile(case, backend)
    return times


def inductor(case: Case) -> Times:
    """Its default pipeline and configurations, without what it times on a GPU: padding, and tuning."""
    times = Times()

    def backend(gm: fx.GraphModule, inputs: list[Any]) -> None:
        import triton

        wrappers: list[str] = []
        generate = lambda graph: wrappers.append(graph.codegen()[0].value)
        compile_to_source(gm, inputs, generate, times.of("planning"))
        with times.of("building"), mock.patch.object(triton, "compile", times.counting(triton.compile)):
            for wrapper in wrappers:
                built_kernels(wrapper)

    times.compile(case, backend)
    return times


def _layers(count: int) -> Model:
    def build(batch: int, tiny: bool) -> Any:
        layers = (nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=True) for _ in range(count))
        return nn.Sequential(*layers), [torch.randn(batch, 128, 512).bfloat16() for _ in range(2)]

    return Model(build, 8, train=True)


def aten_graph(kind: str, nodes: int, device: str) -> fx.GraphModule:
    """A chain of elementwise ops, or a deep network of matmuls with such ops and a reduction between them."""
    graph = fx.Graph()
    with FakeTensorMode():
        like = lambda columns=64: torch.empty(64, columns, device=device)

        def add(op: Any, *args: Any, columns: int = 64) -> fx.Node:
            node = graph.call_function(op, args)
            node.meta["val"] = like(columns)
            return node

        x, weight = graph.placeholder("x"), graph.placeholder("weight")
        x.meta["val"], weight.meta["val"] = like(), like()
        while len(graph.nodes) < nodes:
            y = add(aten.mm.default, x, weight) if kind == "deep" else x
            y = add(aten.tanh.default, add(aten.add.Tensor, y, weight))
            x = (
                add(aten.sub.Tensor, y, add(aten.amax.default, y, [1], True, columns=1))
                if kind == "deep"
                else y
            )
    graph.output((x,))
    return fx.GraphModule({}, graph)


def from_aten(module: fx.GraphModule) -> Times:
    """From cleaning up to the cache's entry and the host function."""
    from fxfuse.backends.triton import interpreter
    from fxfuse.backends.triton.backend import InterpreterBackend
    from fxfuse.compiler import Compiler
    from fxfuse.frontend.capture.cleanup import clean_up
    from fxfuse.options import Options
    from fxfuse.runtime.compiled_graph import CompiledGraph
    from fxfuse.runtime.graph_cache import GraphCacheEntry

    times, compiler = Times(), Compiler(InterpreterBackend(torch.device("meta"), like_cuda=True), Options())
    with times.of("all"), mock.patch.object(interpreter, "launcher", lambda source: None):
        clean_up(module.graph)
        entry = GraphCacheEntry(compiler, "key")
        with times.of("planning"):
            planned = CompiledGraph(module, "inference", (), compiler, entry.discard)
        entry.keep(planned)
        entry.read()()
    return times


def work(name: str, kind: str, folder: str, warm_up: bool) -> dict[str, float]:
    compiler = {"fxfuse": fxfuse, "inductor": inductor}[kind]
    if warm_up and not mock_h100.cache_info().currsize:  # so that no case is charged for imports
        mock_h100()
        compiler(CASES[WARM_UP])
    mock_h100()
    gc.collect()
    gc.freeze()  # nor for collections that walk what earlier ones left
    series, _, count = name.partition(":")
    with caches_in(Path(folder, name)):
        if series in ("deep", "chain"):
            return from_aten(aten_graph(series, int(count), "meta")).stages()
        return compiler(_layers(int(count)) if count else CASES[name]).stages()


if __name__ == "__main__":
    serve(work)
