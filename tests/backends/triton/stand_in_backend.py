"""torch.compile's CUDA path, from Dynamo to the driver. Run by test_stand_in.py."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from benchmarks import tiles, tiles_worker
from benchmarks.cases import CASES
from benchmarks.workloads import TINY
from fxfuse.backends.triton import build, triton_compiler
from fxfuse.compiler import Compiler
from fxfuse.runtime import graph_cache
from tests.gpu.test_runtime import randn
from tests.support.fake_cuda import gpu, launch_log  # noqa: F401

READ = graph_cache.GraphCacheEntry.read


@pytest.fixture(autouse=True)
def fresh():
    gpu.replays = 0


def compiled(function, dynamic=None, **options):
    options = {"on_error": "raise", **options}
    return torch.compile(function, backend="fxfuse", fullgraph=True, dynamic=dynamic, options=options)


def gate(x, bias):
    return torch.relu(x + bias) * x


def test_inference_is_one_launch_on_the_arguments_own_memory():
    x, bias = randn(6, 32).bfloat16(), randn(32).bfloat16()
    y = compiled(gate)(x, bias)
    assert torch.equal(y, gate(x, bias))
    (launch,) = gpu.launches
    assert {x.data_ptr(), bias.data_ptr(), y.data_ptr()} <= set(launch.args)


def test_other_devices_streams_and_threads():
    function, x, bias = compiled(gate), randn(6, 32).to("cuda:1"), randn(32).to("cuda:1")
    function(x, bias)
    assert torch.cuda.current_device() == 0
    with torch.cuda.stream(side := torch.cuda.Stream(1)):
        function(x, bias)
    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(function, x, bias).result()
    assert y.device == x.device and torch.equal(y, gate(x, bias))
    assert [(launch.device, launch.stream) for launch in gpu.launches] == [
        (1, 0),
        (1, side.cuda_stream),
        (1, 0),
    ]


def test_alignment_is_checked_on_each_call():
    function, storage, bias = compiled(gate), randn(80), randn(32)
    for offset in (0, 1, 4, 3):
        x = storage[offset : offset + 64].view(2, 32)
        assert torch.equal(function(x, bias), gate(x, bias))
    assert len(gpu.launches) == 4


def test_dynamic_sizes_and_floats():
    def function(x, factor):
        return torch.softmax(x * factor, -1) + x.shape[0]

    fused = compiled(function, dynamic=True)
    for size, factor in [((3, 32), 0.1), ((5, 7), 2.5), ((2, 300), -1.0)]:
        count = len(gpu.launches)
        assert_close(fused(x := randn(*size), factor), function(x, factor))
        assert len(gpu.launches) > count


def test_writes_to_many_arguments():
    def step(weights, gradients):
        for weight, gradient in zip(weights, gradients):
            weight.mul_(0.5).sub_(gradient)

    fused, weights = compiled(step), [randn(3 + n) for n in range(20)]
    expected = copy.deepcopy(weights)
    for _ in range(2):
        gradients = [randn(*weight.shape) for weight in weights]
        fused(weights, gradients), step(expected, gradients)
    assert_close(weights, expected, rtol=0, atol=0)
    assert gpu.launches


@pytest.mark.parametrize(
    "options", [{}, {"memory": "arena"}, {"cudagraphs": True}, {"autotune": True}], ids=str
)
def test_training(options):
    nn = torch.nn
    eager = nn.Sequential(
        nn.Linear(8, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Linear(16, 8), nn.LayerNorm(8)
    ).cuda()
    model = copy.deepcopy(eager)
    fused, held = compiled(model, **options), []
    for _ in range(4):
        x, z, tangent = randn(3, 12, 8)
        for module, function in [(model, fused), (eager, eager)]:
            module.zero_grad()
            outputs = function(x), function(z)  # the first call's saved tensors must survive the second
            ((outputs[0] - outputs[1]) * tangent).mean().backward()
            held.append(
                (outputs, [p.grad for p in module.parameters()], [b.clone() for b in module.buffers()])
            )
            with torch.no_grad():
                for parameter in module.parameters():
                    parameter -= 0.1 * parameter.grad
    assert_close(held[::2], held[1::2])
    assert gpu.launches and gpu.replays == (12 if "cudagraphs" in options else 0)


def test_replays_with_saved_views_of_inputs_dropout_and_changing_shapes():
    def function(x, weight):
        return torch.nn.functional.dropout(torch.nn.functional.linear(x, weight).tanh() * 2, 0.5) + 1

    weight, results = torch.nn.Parameter(randn(8, 8)), []
    for each in (compiled(function, dynamic=True, cudagraphs=True), function):
        torch.manual_seed(0)
        outputs = [each(randn(3, 2, rows, 8)[1], weight) for rows in [5, 7] * 3]
        results.append([(y, torch.autograd.grad(y, weight, randn(*y.shape))) for y in outputs])
    assert_close(*results)
    assert gpu.replays == 4


@pytest.mark.parametrize("options", [{"cudagraphs": True}, {"autotune": True}], ids=str)
def test_a_warm_start_neither_plans_nor_builds(options, monkeypatch):
    monkeypatch.setattr(graph_cache.GraphCacheEntry, "read", READ)
    x, bias = randn(6, 32).requires_grad_(), torch.nn.Parameter(randn(32))
    for _ in range(2):
        gpu.launches.clear()
        gpu.replays, fused = 0, compiled(gate, **options)
        for _ in range(3):
            assert_close(*(torch.autograd.grad(each(x, bias).sum(), (x, bias)) for each in (fused, gate)))
        assert gpu.launches and gpu.replays == (2 if "cudagraphs" in options else 0)
        torch.compiler.reset()
        build._binary.cache_clear()
        monkeypatch.setattr(Compiler, "specialize", None)
        monkeypatch.setattr(triton_compiler, "compile_kernel", None)


def test_the_sweep_of_tiles_finds_the_fastest(monkeypatch):
    monkeypatch.setitem(CASES, "tiny", TINY["swiglu_train"])
    monkeypatch.setattr(tiles_worker, "SCALES", (1, 2))
    monkeypatch.setattr(gpu, "milliseconds", lambda launch: 1e4 / launch.block[0] / launch.grid[0])
    text = tiles.report({"tiny": tiles_worker.survey("tiny")}, ["tiny", "rope"])
    assert len(re.findall(r"tiny .* 1024, 4 warps .* 1024, 8 warps +2\.00", text)) == 2, text
    assert "Over 2 launches the default takes 2.00x" in text and "not reached: rope" in text
