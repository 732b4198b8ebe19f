"""The runtime on CUDA. With no GPU, test_stand_in.py runs these against the stand-in driver."""

import gc
import logging
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fxfuse._compat.bindings import view
from fxfuse._compat.cuda import current_stream, empty_strided
from fxfuse.backends.triton import interpreter
from fxfuse.backends.triton.autotune import fastest
from fxfuse.backends.triton.build import build
from fxfuse.backends.triton.cudagraphs import replay
from fxfuse.backends.triton.cudagraphs.replay import Replayed
from fxfuse.backends.triton.launch import cuda
from fxfuse.backends.triton.launch.table import PointerTable, TensorTable
from tests.backends.triton.sources import kernel, scale

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DEVICE = torch.device("cuda", 0)
INCREMENT = kernel(
    "table:*i64:16",
    """
    x = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(x, tl.load(x) + 1)
    """,
    warps=1,
)


def load(source, index=0):
    major, minor = torch.cuda.get_device_capability(index)
    (binary,) = build([source], 10 * major + minor)
    return cuda.launcher(binary, index)


def scaled(x, factor=2.0):
    """x * factor + 1, as a generated host function would do it."""
    with cuda.on_device(x.device.index):
        out = empty_strided(tuple(x.shape), x.stride(), x.dtype)
        stream, n = current_stream(x.device.index), x.numel()
        load(scale(), x.device.index)(-(-n // 128), stream, x.data_ptr(), out.data_ptr(), n, factor)
    return out


def randn(*size):
    return torch.randn(size, device=DEVICE)


def test_every_scalar_type_arrives_whole():
    body = "\n".join(f"tl.store(out + {i}, {name})" for i, name in enumerate(["flag", "a", "b", "f", "d"]))
    launch, out = load(kernel("out:*fp64 flag:i1 a:i32 b:i64 f:fp32 d:fp64", body)), randn(5).double()
    for flag, f in [(True, 0.1), (False, 3), (True, -math.inf)]:
        launch(1, current_stream(0), out.data_ptr(), flag, -(2**31), -(2**40) - 1, f, 0.1)
        assert out.tolist() == [flag, -(2**31), -(2**40) - 1, torch.tensor(f).item(), 0.1]


@pytest.mark.parametrize("count", [0, 118, 119])
def test_any_number_of_arguments_and_the_spelled_call(count):
    names = [f"n{i}" for i in range(count)]
    body = "\n".join(["total = 1", *(f"total += {name}" for name in names), "tl.store(out, total)"])
    launch, out = load(kernel("out:*fp32 " + " ".join(f"{name}:i32" for name in names), body)), randn(1)
    eval(launch.spell("k", "1", "0", [str(out.data_ptr()), *map(str, range(count))]), {"k": launch.direct})
    assert out.item() == 1 + sum(range(count))


def test_an_empty_grid_launches_nothing():
    assert scaled(randn(0)).shape == (0,)
    torch.cuda.synchronize()


def test_a_kernel_with_more_than_48_kb_of_shared_memory():
    body = """
        i = tl.arange(0, 16384)
        tl.store(out + i, tl.gather(tl.load(x + i), 16383 - i, 0))
    """
    source, x, out = kernel("x:*fp32:16 out:*fp32:16", body, warps=16), randn(16384), randn(16384)
    assert build([source], 90)[0].shared > 48 << 10
    load(source)(1, current_stream(0), x.data_ptr(), out.data_ptr())
    assert torch.equal(out.cpu(), x.cpu().flip(0))


def test_a_fresh_thread_and_a_side_stream():
    x, side = randn(300), torch.cuda.Stream()
    expected = scaled(x)
    scaled(x)  # leaves a free block, so the thread calls no cudaMalloc, which would give it a context
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(scaled, x).result(), x * 2 + 1)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        assert torch.equal(scaled(x), expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    x = torch.ones(4, device="cuda:1")
    assert scaled(x).tolist() == [3] * 4 and torch.cuda.current_device() == 0


def test_view_shares_storage():
    x = randn(12)[2:]
    assert torch.equal(view(x, (2, 2), (4, 1), 1), x[1:9].view(2, 4)[:, :2])


@pytest.mark.parametrize("type", ["bf16", "fp16", "fp32", "fp64"])
def test_the_interpreter_gives_the_gpus_bits(type):
    dtype = {"bf16": torch.bfloat16, "fp16": torch.half, "fp32": torch.float, "fp64": torch.double}[type]
    body = """
        i = tl.arange(0, 1024)
        a, b = tl.load(x + i), tl.load(x + 1023 - i)
        wide = a.to(tl.float64) * 1.0000001
        tl.store(out + i, a * b + a - b)
        tl.store(out + 1024 + i, tl.fma(a, b, a))
        tl.store(out + 2048 + i, tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL))
        tl.store(out + 3072 + i, tl.minimum(a, b))
        tl.store(out + 4096 + i, wide.to(tl.float32).to(a.dtype))
        tl.store(out + 5120 + i, tl.floor(a.to(tl.float32)) + tl.rand(5, i))
    """
    source, x = kernel(f"x:*{type} out:*{type}", body), torch.randn(1024).to(dtype)
    x[:6], x[-2:] = torch.tensor([0.0, -0.0, math.nan, math.inf, -1e-40, 6e-8]), torch.tensor([0.0, -0.0])
    expected, on_gpu, out = torch.empty(6144, dtype=dtype), x.to(DEVICE), randn(6144).to(dtype)
    interpreter.launcher(source)(1, x, expected)
    load(source)(1, current_stream(0), on_gpu.data_ptr(), out.data_ptr())
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(out.cpu().nan_to_num().signbit(), expected.nan_to_num().signbit())


def increment(table, *tensors):
    stream = current_stream(0)
    address = table.address(stream, tuple(x.data_ptr() for x in tensors))
    load(INCREMENT)(len(tensors), stream, address)
    return address


def test_a_table_is_kept_for_each_thread_and_stream_until_it_changes():
    table, (a, b, c) = PointerTable(DEVICE), torch.zeros(3, 1, device=DEVICE)
    first = increment(table, a, b)
    with ThreadPoolExecutor(1) as pool, cuda.on_device(0):
        assert pool.submit(cuda.on_device(0)(increment), table, c).result() != first
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert increment(table, c) != first
    torch.cuda.synchronize()
    assert increment(table, a, b) == first != increment(table, a, c)
    assert [a.item(), b.item(), c.item()] == [3, 2, 3]


def test_a_captured_table_outlives_later_calls():
    table, (a, b), graph = PointerTable(DEVICE), torch.zeros(2, 1, device=DEVICE), torch.cuda.CUDAGraph()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda.synchronize()
        increment(table, a)
        with torch.cuda.graph(graph, stream=side):
            increment(table, a)
        increment(table, a)  # the capture has uploaded nothing yet
        for _ in range(3):
            increment(table, b), increment(table, b, a)
        graph.replay()
        assert [a.item(), b.item()] == [6, 6]


def wrap(function, mutated=(), static=()):
    """The replayed function, with the number of times that its Python has run in `.runs`."""

    def run(args):
        call.runs += 1
        values = list(args)
        args.clear()
        return function(*values)

    def call(*args):
        return boxed(list(args))

    call.runs, boxed = 0, Replayed(run, mutated, static, DEVICE)
    return call


def test_replays_see_new_inputs_and_parameters_and_spare_held_results():
    call, w, held = wrap(lambda x, w: (scaled(x @ w),), static=[1]), randn(8, 8), []
    for step in range(12):
        w = randn(8, 8) if step == 6 else w.add_(1)
        x = randn(4, 8)
        held.append((call(x, w)[0], x @ w * 2 + 1, w))
    assert call.runs == 6  # for each address of w: two calls and a capture
    for actual, expected, _ in held:
        torch.testing.assert_close(actual, expected)


def test_writes_to_arguments_happen_once_for_each_call():
    table, counters = PointerTable(DEVICE), torch.zeros(2, 1, device=DEVICE)
    call = wrap(lambda x: (increment(table, x) and None,), mutated=[0])
    for step in range(11):
        assert call(counters[step % 2]) == (None,)
    assert counters.tolist() == [[6], [5]] and call.runs == 6


def test_replays_keep_layouts_and_aliases():
    def function(x, wide, w, n):
        y = x + wide
        return y, y[1:].T, (y * n)[:, ::2], x, x[1], w.T, y > 0, y[:0] + 1, n

    call, w = wrap(function, static=[2]), randn(5, 3)[1:]
    for _ in range(4):
        args = randn(4, 7)[:, 1::2], randn(3).expand(4, 3), w, 3
        actual, expected = call(*args), function(*args)
        torch.testing.assert_close(actual, expected, check_stride=True)
        assert [x.storage_offset() for x in actual[:-1]] == [x.storage_offset() for x in expected[:-1]]
        assert actual[1].data_ptr() == actual[0][1].data_ptr() and actual[3] is args[0]
        assert actual[1].add_(1)._version == actual[0]._version
        assert actual[4].data_ptr() == args[0][1].data_ptr() and actual[5].data_ptr() == w.data_ptr()
    assert call.runs == 3


def test_replays_draw_eagers_random_stream():
    function, x = lambda x: (x + torch.rand_like(x),), randn(64)
    call, results = wrap(function), []
    for run in (call, function):
        torch.manual_seed(0)
        results.append([run(x) for _ in range(5)] + [randn(3)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert call.runs == 3


def test_a_recording_serves_inference_mode_and_its_absence():
    call = wrap(lambda x: (scaled(x),))
    for inference in [True, True, True, False, True]:
        with torch.inference_mode(inference):
            (y,) = call(x := randn(4))
            assert torch.equal(y, x * 2 + 1) and y.is_inference() == inference
    assert call.runs == 3


def synchronises(x):
    torch.cuda.current_stream().synchronize()
    return x + 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x * x.sum().item(), "reads a value back"),
        (lambda x: x[x > 0], "reads a value back"),
        (lambda x: x + torch.ones(7).to(x.device), "uses a device other"),
        (lambda x: x.cpu(), "a result is on cpu"),
        (lambda x: x.as_strided((2,), (1,), 0) + 1, "counts its offset"),
        (synchronises, "CUDA error"),
    ],
)
def test_what_cannot_be_captured_runs_normally(function, reason, caplog):
    call = wrap(lambda x: (function(x),))
    with caplog.at_level(logging.WARNING, "fxfuse"):
        for _ in range(4):
            assert torch.equal(call(x := randn(8)[1:])[0], function(x))
    assert len(caplog.records) == 1 and reason in caplog.text
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    test_replays_draw_eagers_random_stream()


@pytest.mark.parametrize("spoil", [synchronises, lambda x: x + x.sum().item()])
def test_a_failed_capture_spares_the_recordings_that_share_its_pool(spoil):
    call = wrap(lambda x: (scaled(x if len(x) == 4 else spoil(x)),))
    for size in [4, 4, 5, 5]:
        call(randn(size))
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.equal(call(x := randn(4))[0], x * 2 + 1) and call.runs == 6


def test_a_cpu_argument_runs_normally(caplog):
    call, x = wrap(lambda x, s: (scaled(x, s.item()),)), randn(4)
    for factor in range(4):
        assert torch.equal(call(x, torch.tensor(float(factor)))[0], x * factor + 1)
    assert "an argument is on cpu" in caplog.text


def test_a_callers_own_capture_takes_the_launches():
    call, x, graph = wrap(lambda x: (scaled(x),)), randn(4), torch.cuda.CUDAGraph()
    for _ in range(3):
        call(x)
    with torch.cuda.graph(graph):
        (y,) = call(x)
    x += 1
    graph.replay()
    assert torch.equal(y, x * 2 + 1)


def test_many_shapes_share_bounded_memory(monkeypatch, caplog):
    monkeypatch.setattr(replay, "MOST_RECORDINGS", 4)
    call, x = wrap(lambda x: (x * 2 + 1,)), randn(3 << 20)
    other = torch.cuda.CUDAGraph()  # while any graph lives, torch 2.11 holds a block for the generator
    with torch.cuda.graph(other):
        x.add_(1)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for _ in range(3):
        for cut in range(6):
            assert torch.equal(call(x[cut * 4 :])[0], x[cut * 4 :] * 2 + 1)
    assert call.runs == 4 * 3 + 2 * 3 and "it has 4 already" in caplog.text
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before <= 3 * x.nbytes  # one argument, one temporary, one result


def test_dropping_the_function_frees_its_recordings():
    x = randn(3 << 20)
    torch.cuda.empty_cache()
    before, call = torch.cuda.memory_reserved(), wrap(lambda x: (x + 1,))
    for _ in range(3):
        call(x)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() >= before + 2 * x.nbytes
    del call
    gc.collect()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= before


def test_threads_share_a_recording():
    call, inputs = wrap(lambda x: (x * 2,)), [randn(64) for _ in range(24)]
    for x in inputs[:2]:
        call(x)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, x * 2) for x, (y,) in zip(inputs, pool.map(call, inputs)))
    assert call.runs == 3


def test_tuning_disturbs_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path))
    x = randn(1024)
    before, state = x.clone(), torch.cuda.get_rng_state()
    broken = kernel("x:*fp32 out:*fp32 n:i32 factor:fp32", "tl.arange(0, 3)")
    candidates = [(broken, 1), (scale(block=512), 2), (scale(block=1024), 1)]
    assert fastest(candidates, [x, x, 1024, 2.0], DEVICE) in (1, 2)
    assert fastest([(INCREMENT, 2), (INCREMENT, 2)], [TensorTable([x[0], x[1]])], DEVICE) in (0, 1)
    assert torch.equal(x, before) and torch.equal(torch.cuda.get_rng_state(), state)
