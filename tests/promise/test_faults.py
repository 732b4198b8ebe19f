"""Kernels that fail to compile, a missing Triton, odd names, and leaks."""

import contextlib
import gc
import importlib.util
import itertools
import sys
import warnings
import weakref
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxfuse.backends.triton import build, triton_source
from fxfuse.backends.triton.backend import CudaBackend, InterpreterBackend
from fxfuse.compiler import Compiler
from fxfuse.errors import BuildError, LoadError, warn_once
from fxfuse.lower import trial
from tests.support.agree import STRICT, assert_same, observe, watching
from tests.support.scenarios import PATHS, assert_plays_alike, random, with_gradients


@contextlib.contextmanager
def failing(chosen, tmp_path):
    """Triton rejects each kernel whose name is `chosen`. Even the interpreter's kernels are shown to it."""
    kinds, rejected = {kind: kind.load for kind in (CudaBackend, InterpreterBackend)}, []

    def compile_kernel(source, *_):
        raise RuntimeError("planted")

    def load_some(backend, kernels):
        bad = {at: kernel.source for at, kernel in kernels.items() if chosen(kernel.name)}
        if not bad:
            return kinds[type(backend)](backend, kernels)
        rejected.extend(bad.values())
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FXFUSE_CACHE_DIR", str(tmp_path))
            patch.setattr(build._compiler(), "compile_kernel", compile_kernel)
            raise LoadError(dict(zip(bad, build.build(list(bad.values()), 90))))

    with (
        mock.patch.object(CudaBackend, "load", load_some),
        mock.patch.object(InterpreterBackend, "load", load_some),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        yield rejected, said


def composite(compile, device):
    model = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.GroupNorm(2, 4)).to(
        device
    )
    x = random(device, 3, 2, 4, 4).contiguous(memory_format=torch.channels_last).requires_grad_()
    labels = torch.tensor([1, 5, 0], device=device)
    loss = compile(lambda x: F.cross_entropy(F.layer_norm(model(x).flatten(1), (16,)), labels))(x)
    return with_gradients(loss, x, model[1].weight), list(model.buffers())


def pieces(compile, device):
    def fn(x):
        a, b = x.chunk(2, 1)
        return F.pad(torch.cat([-b, a * 2], 1).roll(1, 0), (1, 2)).t().contiguous().softmax(0)

    x = random(device, 4, 8, grad=True)
    return with_gradients(compile(fn)(x), x)


def writes(compile, device):
    def fn(cache, x, at, xs):
        cache[at] = x * 2
        cache[:, 0] += 1
        torch._foreach_addcmul_(xs, xs, xs, 0.5)
        return x.mul_(3).sin() + cache.sum(0)

    args = random(device, 4, 8), random(device, 8), torch.tensor([2], device=device)
    xs = [random(device, 3), random(device, 2, 2)]
    return compile(fn)(*args, xs), args, xs


@pytest.mark.parametrize("scenario", [composite, pieces, writes])
def test_kernels_that_fail_to_compile_run_in_eager(scenario, device, tmp_path):
    with failing(lambda name: True, tmp_path) as (rejected, said):
        assert_plays_alike(scenario, device, backend="fxfuse", options={"interpret": True})
    scripts = [
        str(each.message).rpartition("run: python ")[2] for each in said if "fxfuse" in str(each.message)
    ]
    assert rejected and len(scripts) == len(set(scripts)) == len(set(rejected))


def test_one_failure_is_one_warning_with_a_script_and_other_kernels_still_run(device, tmp_path):
    fn = lambda x: ((x * 2).sin() @ x).relu() + 1
    x, compiled = (
        random(device, 4, 4, grad=True),
        torch.compile(fn, backend="fxfuse", options={"interpret": True}),
    )
    with failing(lambda name: "cos" in name, tmp_path) as (rejected, said), watching() as built:
        for _ in range(3):
            assert_same(observe(compiled, (x,)), observe(fn, (x,)))
    (warning,) = (str(each.message) for each in said if "fxfuse" in str(each.message))
    assert "planted" in warning and built.eager_calls["cos"] == "its kernel failed to compile"
    assert built.plans[-1].program.name == "backward" and built.plans[-1].kernels
    assert rejected[0].text in Path(warning.rpartition("run: python ")[2]).read_text()


def test_a_graph_that_cannot_be_traced_runs_in_eager():
    fn, x = lambda x: (x + 1).polygamma_(1) * 2, torch.rand(8)  # it has no functional form
    with pytest.warns(RuntimeWarning, match="runs a graph in eager.*polygamma_"):
        assert torch.equal(torch.compile(fn, backend="fxfuse")(x), fn(x))
    with pytest.raises(RuntimeError, match="polygamma_"):
        torch.compile(fn, backend="fxfuse", options={"on_error": "raise"})(x)


@pytest.mark.parametrize("name", ["forward", "backward"])
def test_a_graph_that_cannot_be_planned_runs_in_eager(name, monkeypatch):
    specialize = Compiler.specialize
    monkeypatch.setattr(
        Compiler,
        "specialize",
        lambda self, graph: {}[name] if graph.name == name else specialize(self, graph),
    )
    fn, args = lambda x: (x * 2).sin(), (torch.randn(8, requires_grad=True),)
    with pytest.warns(RuntimeWarning, match=f"runs a graph in eager.*{name}"):
        assert_same(observe(torch.compile(fn, backend="fxfuse"), args), observe(fn, args))


def test_a_failure_is_raised_on_request(device, tmp_path):
    with failing(lambda name: True, tmp_path), pytest.raises(Exception, match="planted") as caught:
        torch.compile(lambda x: x * 2 + 1, backend="fxfuse", options=STRICT)(random(device, 4))
    assert isinstance(caught.value.inner_exception, BuildError)


def test_a_missing_triton_is_said_once(monkeypatch):
    monkeypatch.setattr(triton_source, "importlib", mock.Mock(**{"util.find_spec.return_value": None}))
    warn_once.cache_clear()
    x = torch.randn(4)
    with pytest.warns(RuntimeWarning) as said:
        for fn in (lambda x: x * 2 + 1, lambda x: x.sin() * 3):
            assert torch.equal(torch.compile(fn, backend="fxfuse", options={"interpret": True})(x), fn(x))
    assert ["Triton" in str(each.message) for each in said if "fxfuse" in str(each.message)] == [True]


def test_odd_names_and_paths_stay_text(device, tmp_path):
    path = tmp_path / "é '\"\\\nraise SystemExit #.py"
    path.write_text(
        "def 函数(args, torch, math, s0, _view, é, run, int):\n"
        "    return ((args * torch + math - s0) * _view + é / run).sin() * int"
        "  # ''' \"\"\" \f \u2028 é \\\n",
        encoding="utf-8",
    )
    spec = importlib.util.spec_from_file_location("odd", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

    def scenario(compile, device):
        return compile(module.函数, dynamic=True)(*(random(device, 4) for _ in range(8)))

    (kernel,) = assert_plays_alike(scenario, device, backend="fxfuse", options=STRICT).kernels
    text = getattr(kernel, "source", kernel).text  # Triton's or LLVM's
    assert all(line.lstrip().startswith(("#", ";")) for line in text.splitlines() if "Exit" in line)


def step(x, w, state):
    h = F.layer_norm((x * 2).sin() @ w, (8,))
    state.add_(h.detach().mean(0))
    return h.softmax(-1), h[1:]


def train_once(compiled, device):
    """Gives a weak reference to the memory of each tensor involved."""
    args = random(device, 4, 8, grad=True), random(device, 8, 8, grad=True), random(device, 8)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t.detach(), lambda t: t):
        outputs = compiled(*args)
    sum(each.sum() for each in outputs).backward()
    storages = [weakref.ref(t.untyped_storage()) for t in (*args, *outputs, *saved, args[0].grad)]
    saved.clear()
    return storages


@pytest.mark.parametrize("options", [*PATHS.values(), STRICT | {"memory": "arena"}], ids=[*PATHS, "arena"])
def test_a_call_keeps_no_tensor_even_without_the_garbage_collector(options, device):
    compiled = torch.compile(step, backend="fxfuse", options=options, fullgraph=True)
    first = train_once(compiled, device)
    gc.collect()  # Dynamo's own cycles hold the arguments that it traced
    gc.disable()
    try:
        assert not [each for each in first + train_once(compiled, device) if each() is not None]
    finally:
        gc.enable()


def growth(work, count, measure):
    """What `count` runs of `work` add to a measure, once it is warm."""
    readings = []
    for runs in (2, count):
        for _ in range(runs):
            work()
        sys._clear_type_cache()  # it holds on to names
        while gc.collect():  # interned expressions go one level at a time
            pass
        readings.append(measure())
    return readings[1] - readings[0]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("count", [200, pytest.param(10_000, marks=pytest.mark.sweep)])
def test_calls_leave_nothing_behind(count, path, device):
    compiled = torch.compile(lambda x: (x * 2).sin() @ x, backend="fxfuse", options=PATHS[path])
    x = random(device, 4, 4, grad=True)
    work, spell = lambda: compiled(x).sum().backward(), count // 4
    # Python's caches fill now and then. A leak is at least one object for each call, in every spell.
    assert min(growth(work, spell, sys.getallocatedblocks) for _ in range(4)) < spell / 2


@pytest.mark.parametrize("count", [2, pytest.param(200, marks=pytest.mark.sweep)])
def test_compilations_leave_nothing_behind(count):
    """In the interpreter: on CUDA, binaries are kept on purpose."""
    pytest.importorskip("triton")
    sizes = itertools.count(2)

    def work():
        fn = lambda x: (x * 2).sin().softmax(-1) @ x.t()
        x = random("cpu", 3, next(sizes), grad=True)
        torch.compile(fn, backend="fxfuse", options=STRICT, dynamic=False)(x).sum().backward()
        torch.compiler.reset()

    def census():
        """torch keeps a few records of each compilation, but none of these."""
        trial._attempt.cache_clear()  # it is bounded, and holds no tensor
        kinds = map(type, gc.get_objects())
        heavy = torch.Tensor, torch.fx.Graph, torch.nn.Module
        return Counter(kind for kind in kinds if issubclass(kind, heavy) or "fxfuse" in str(kind.__module__))

    assert not growth(work, count, census)
