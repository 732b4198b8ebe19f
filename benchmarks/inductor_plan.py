"""Inductor's plan for an H100, on a machine with no GPU.

The default `torch.compile` pipeline runs on fake CUDA tensors, and stops where the generated source
would be handed to Triton. Nothing is compiled or run. This needs a process of its own: see mock_h100.py.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch._inductor import compile_fx, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.graph import GraphLowering
from torch._inductor.ir import Layout
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map_only

from benchmarks.cases import CASES, Case
from benchmarks.inductor_wrappers import Wrappers, sources
from benchmarks.mock_h100 import mock_h100
from benchmarks.workers import serve
from fxfuse._compat.measuring import forget_compilations
from fxfuse.tools.isolation import private_compile


class _Planned(Exception):
    """Raised in place of running the compiled function."""


def _stop(*_: Any) -> NoReturn:
    raise _Planned


def _hint(size: Any) -> int:
    return int(V.graph.sizevars.optimization_hint(size))


class _Traffic:
    """Counts bytes from the loads and stores that Triton codegen emits for one graph."""

    def __init__(self) -> None:
        # (kernel, buffer, is a store) -> reduction loop -> index -> elements
        self.accesses: dict[Any, dict[int, dict[Any, int]]] = defaultdict(lambda: defaultdict(dict))
        self.loop = 0

    def spy(self, method: str) -> Any:
        original = getattr(TritonKernel, method)

        def wrapped(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            if method == "codegen_body":
                self.loop += 1
            else:
                name, index = args[:2]
                axes = kernel.range_tree_nodes
                if kernel.is_indirect_indexing(index):
                    sizes = [size for group in kernel.current_node.get_ranges() for size in group]
                else:
                    sizes = [axes[symbol].length for symbol in index.free_symbols if symbol in axes]
                self.accesses[kernel, name, method != "load"][self.loop][index] = _hint(math.prod(sizes))
            return original(kernel, *args, **kwargs)

        return mock.patch.object(TritonKernel, method, wrapped)

    def total(self) -> int:
        """A load in a later reduction loop counts again."""
        total = 0
        dropped = V.graph.removed_buffers | V.graph.inplaced_to_remove
        for (kernel, name, _), loops in self.accesses.items():
            if name in dropped or name in kernel.removed_buffers or name in kernel.inplaced_to_remove:
                continue
            numel, width = _hint(V.graph.get_numel(name)), V.graph.get_dtype(name).itemsize
            total += width * sum(min(numel, sum(loop.values())) for loop in loops.values())
        for kernel in {key[0] for key in self.accesses}:
            for workspace in kernel.args.workspace_args:  # written, then read back
                total += 2 * _hint(workspace.count) * workspace.dtype.itemsize
        return total


def _nbytes(name: str) -> int:
    layout = V.graph.get_buffer(name).get_output_spec()
    # The tuple that an eager call returns has no size: its parts do.
    return _hint(layout.storage_size()) * layout.dtype.itemsize if isinstance(layout, Layout) else 0


def _on_fake_gpu(case: Case) -> tuple[Any, list[Any]]:
    fn, args = case.make("meta")
    made: dict[Tensor, Tensor] = {}  # tied weights stay tied

    def fake(t: Tensor) -> Tensor:
        if t not in made:
            x = torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="cuda:0")
            x.__dict__.update(t.__dict__)  # the marks of dynamic sizes
            made[t] = (nn.Parameter(x, False) if isinstance(t, nn.Parameter) else x).requires_grad_(
                t.requires_grad
            )
        return made[t]

    with FakeTensorMode():
        for module in fn.modules() if isinstance(fn, nn.Module) else ():
            for tensors in (module._parameters, module._buffers):
                tensors.update(tree_map_only(Tensor, fake, tensors))
        return fn, tree_map_only(Tensor, fake, args)


def compile_to_source(
    gm: torch.fx.GraphModule,
    inputs: list[Any],
    generate: Callable[[GraphLowering], None],
    timing: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function,
) -> None:
    """Inductor's default pipeline, up to `generate`. `timing` wraps the part that follows tracing."""

    def to_module(graph: GraphLowering) -> Any:
        generate(graph)
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", "", []
        return SimpleNamespace(call=_stop)

    with (
        # Matmul padding is decided by benchmarking, so it has to be off.
        config.patch(fx_graph_cache=False, compile_threads=1, shape_padding=False),
        torch._functorch.config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True),
        mock.patch.object(GraphLowering, "compile_to_module", to_module),
    ):
        compile_fx.compile_fx(gm, inputs, inner_compile=timing(compile_fx.compile_fx_inner))


@contextlib.contextmanager
def tracing(
    case: Case, study: Callable[[torch.fx.GraphModule, list[Any]], None]
) -> Iterator[Callable[[], None]]:
    """Yields a function that shows `study` the case's one graph, on fake CUDA tensors."""

    def backend(gm: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        study(gm, inputs)
        return _stop

    fn, args = _on_fake_gpu(case)
    with torch.set_grad_enabled(case.train), private_compile(fn, backend=backend, fullgraph=True) as compiled:

        def trace() -> None:
            with contextlib.suppress(_Planned):
                compiled.function(*args)

        yield trace


def built_kernels(wrapper: str) -> dict[str, Any]:
    """The autotuner of each kernel in a generated module, with its configurations compiled."""
    found = {}
    with mock.patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu"):
        for name, source in sources(wrapper).items():
            found[name] = getattr(PyCodeCache.load(source), name)
            if not found[name].compile_results:
                found[name].precompile(warm_cache_only=True)
    return found


def plan(case: Case) -> dict[str, Any]:
    """Totals over the forward graph and, when training, the backward. The case must have no graph break.

    `seconds` is from the partitioned graph to kernel source, and `all_seconds` includes tracing.
    """
    mock_h100()
    result: dict[str, Any] = {"bytes": 0, "seconds": 0.0}
    wrappers, graphs, counting = Wrappers(), 0, 0.0

    def generate(graph: GraphLowering) -> None:
        nonlocal graphs, counting
        traffic = _Traffic()
        with (
            traffic.spy("load"),
            traffic.spy("store"),
            traffic.spy("store_reduction"),
            traffic.spy("codegen_body"),
        ):
            wrapper = graph.codegen()[0].value
        start = time.perf_counter()
        # For an eager call or a template, this is Inductor's own estimate of its operands and results.
        opaque = [node for node in graph.scheduler.nodes if node.is_extern() or node.is_template()]
        eager = sum(node.get_read_write_buffers_sizes() for node in opaque)
        result["bytes"] += traffic.total() + eager
        wrappers.read(wrapper, _nbytes)
        graphs, counting = graphs + 1, counting + time.perf_counter() - start

    @contextlib.contextmanager
    def timed() -> Iterator[None]:
        start = time.perf_counter()
        yield
        result["seconds"] += time.perf_counter() - start

    forget_compilations()
    with tracing(case, lambda gm, inputs: compile_to_source(gm, inputs, generate, timed())) as trace:
        start = time.perf_counter()
        trace()
        result["all_seconds"] = time.perf_counter() - start - counting
    if graphs != 1 + case.train:
        raise ValueError(f"expected {1 + case.train} graphs, and got {graphs}")
    result["seconds"] -= counting
    result |= {"kernels": wrappers.kernels, "eager_calls": wrappers.eager_calls, "peak": wrappers.peak_bytes}
    return result | {"launches": len(wrappers.kernels) + len(wrappers.eager_calls)}


if __name__ == "__main__":
    plan(CASES["bias_gelu_train@small"])  # so that no case is charged for imports and pattern tables
    serve(lambda name: plan(CASES[name]))
