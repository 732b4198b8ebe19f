"""Errors, threads, processes, memory and the cache."""

import ctypes
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.multiprocessing.reductions import StorageWeakRef

import fxfuse
from fxfuse import cache, errors
from fxfuse.backends.llvm import jit
from fxfuse.backends.llvm.backend import LlvmBackend
from fxfuse.backends.llvm.codegen import kernel
from tests.promise.test_faults import composite, pieces, writes
from tests.support.agree import fusing, watching
from tests.support.cpus import HOST, RUNNABLE, allocating_with_fences, fence
from tests.support.scenarios import assert_plays_alike

compiled = lambda fn: torch.compile(fn, backend="fxfuse", options={"on_error": "raise"})
BAD_INDICES = {
    "embedding": lambda x, at: F.embedding(at, x) * 2,
    "index": lambda x, at: x[at] * 2,
    "gather": lambda x, at: x.gather(1, at[None]) * 2,
    "scatter": lambda x, at: (x * 2).scatter(0, at[:, None], 1.0),
    "cross_entropy": lambda x, at: F.cross_entropy(x[:1].expand(len(at), -1), at),
}


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", BAD_INDICES)
def test_a_bad_index_raises_eagers_error_and_touches_nothing(name):
    fn, x, at = BAD_INDICES[name], torch.randn(40, 40), torch.arange(37)
    run = compiled(fn)
    with fusing(), allocating_with_fences(at_end=True):
        for bad in (40, -41, 2**40):
            at[-1] = bad
            with pytest.raises((IndexError, RuntimeError)) as eagers:
                fn(x, at)
            with pytest.raises(eagers.type, match=r"out of range in self.*out of bounds"):
                run(*fence([x, at], at_end=True))
        at[-1] = 0
        torch.testing.assert_close(run(x, at), fn(x, at))


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integer_division_never_traps(dtype):
    run = compiled(lambda a, b: (a // b, a % b + 1))
    a, b = torch.full((21,), torch.iinfo(dtype).min, dtype=dtype), torch.full((21,), -1, dtype=dtype)
    with fusing():
        quotient, remainder = run(a, b)
    assert torch.equal(quotient, a) and remainder.eq(1).all()
    b[20] = 0
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        run(a, b)


def test_a_sums_bits_do_not_depend_on_the_threads(threads):
    fn = lambda x: (x.sum(), x.sum(0), x.var(0), x.view(2, -1).logsumexp(1))
    x, found = torch.randn(1501, 300), []
    with watching() as built:
        for count in (1, 2, 5):
            threads(count)
            found.append(compiled(fn)(x))
    assert any(tile.kernel.partial for tile in built.tiles)
    assert all(torch.equal(*pair) for each in found[1:] for pair in zip(each, found[0]))


def test_threads_share_a_scatter_only_where_its_messages_cannot_meet(threads):
    threads(2)
    x, at = torch.randn(300, 1000), torch.randint(7, (300, 1000))
    for dim, is_shared in [(1, True), (0, False)]:
        fn = lambda x, at, dim=dim: (x * 2).scatter_add(dim, at, x)
        with watching() as built:
            assert torch.equal(compiled(fn)(x, at), fn(x, at))
        assert ("@parallel_for" in built.kernels[-1].module) == is_shared


@pytest.mark.parametrize("count", [1, 3])
def test_many_small_kernels_share_a_launch(count, threads):
    def fn(rows, scale):
        for x in rows:
            x.mul_(scale).add_(1)
        return [(x * x).amax(0) for x in rows[::2]], [x.t().flip(0).abs() * 2 for x in rows[1::2]]

    threads(count)
    shapes = [(3 + n, 17 * n + 1) for n in range(24)] + [(600, 700)]
    ours, scale = [torch.randn(shape) for shape in shapes], torch.tensor(0.3)
    theirs = [x.clone() for x in ours]
    with watching() as built:
        got = compiled(fn)(ours, scale)
    torch.testing.assert_close((got, ours), (fn(theirs, scale), theirs), rtol=0, atol=0)
    assert not built.eager_calls and len(built.kernels) <= 5 < len(shapes) <= len(built.tiles)


def test_a_bad_index_among_many_small_kernels_raises():
    fn = compiled(lambda tables, at: [x * 2 + 1 for x in tables] + [tables[0].flip(0)[at] * 2])
    tables = [torch.randn(5 + n) for n in range(12)]
    with watching() as built:
        fn(tables, torch.tensor([4]))
    assert len(built.kernels) == 2
    with pytest.raises(IndexError, match="out of range"):
        fn(tables, torch.tensor([5]))


def test_a_kernel_releases_the_gil_and_runs_on_several_threads_at_once():
    run, inputs = compiled(lambda x: x.sin().softmax(-1)), [torch.randn(300, 1000) for _ in range(4)]
    with fusing():
        wanted = [run(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, inputs * 5), wanted * 5))
    # This kernel waits for its argument to change, which Python can bring about only if it has the GIL.
    waits = "define i32 @run(ptr %p) {\nbr label %l\nl:\n%x = load volatile i8, ptr %p\n"
    waits += "%no = icmp eq i8 %x, 0\nbr i1 %no, label %l, label %end\nend:\nret i32 7\n}"
    flag = ctypes.create_string_buffer(1)
    threading.Timer(0.05, flag.__setitem__, (0, b"x")).start()
    assert jit.load(waits, HOST.instructions)(flag) == 7


def test_a_forked_process_can_run_and_build_kernels(threads):
    threads(2)
    run, x = compiled(lambda x: (x * 2 + 1,)), torch.ones(1 << 20)
    with fusing():
        run(x)  # which starts the threads that the child won't have

    def child():
        right = run(x)[0][-1] == 3 and compiled(lambda x: x * 3 + 1)(x[:9])[0] == 4
        sys.exit(0 if right else 1)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)
@pytest.mark.parametrize(
    "fn", [lambda x: x * 2 + 1, lambda x: (x[:, :2] * 2 + 1) @ x[:2]], ids=["kernel", "matmul"]
)
def test_a_large_result_asks_for_huge_pages_and_is_an_ordinary_tensor(fn):
    def flags_at(address):
        for line in Path("/proc/self/smaps").read_text().splitlines():
            if "-" in (first := line.split()[0]):
                low, high = (int(each, 16) for each in first.split("-"))
            elif first == "VmFlags:" and low <= address < high:
                return line.split()

    with fusing("mm"):
        result = compiled(fn)(x := torch.ones(10 << 10, 1 << 10))
    assert torch.equal(result, fn(x))
    middle = result.data_ptr() + result.nbytes // 2
    assert "hg" in flags_at(middle) and result.untyped_storage().resizable()
    storage = StorageWeakRef(result.untyped_storage())
    del result
    assert storage.expired()  # no pool of ours holds on to it


@pytest.mark.skipif(len(RUNNABLE) < 2, reason="needs two instruction sets")
def test_machine_code_is_cached_by_the_cpus_features(monkeypatch):
    written, write = [], cache.write
    monkeypatch.setattr(cache, "write", lambda kind, key, data: (written.append(key), write(kind, key, data)))
    for instructions in RUNNABLE[:2] * 2:
        assert jit.load("define i32 @run(ptr %p) { ret i32 31337 }", instructions)(b"") == 31337
    assert len(written) == 2 and all(each.features in key for each, key in zip(RUNNABLE, written))
    assert HOST.instructions.features in repr(LlvmBackend(cpu=HOST))  # which is in a graph's key


def test_without_llvmlite_it_says_so_once_and_runs_eager_calls(monkeypatch):
    def missing():
        raise ImportError("No module named 'llvmlite'")

    monkeypatch.setattr(jit, "_llvm", missing)
    jit.require_toolchain.cache_clear()
    errors.warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="generates no kernels.*llvmlite") as caught, watching() as built:
        for fn in (lambda x: x * 2 + 1, lambda x: x * 3 - 1):
            assert torch.equal(torch.compile(fn, backend="fxfuse")(torch.ones(3)), fn(torch.ones(3)))
    assert len(caught) == 1 and built.plans and not built.kernels


@pytest.mark.parametrize("scenario", [composite, pieces, writes])
def test_kernels_that_llvm_rejects_run_in_eager(scenario, monkeypatch):
    load = jit.load
    monkeypatch.setattr(jit, "load", lambda module, instructions: load("planted" + module, instructions))
    errors.warn_once.cache_clear()
    with pytest.warns(RuntimeWarning, match="LLVM rejects a kernel"):
        built = assert_plays_alike(scenario, "cpu", backend="fxfuse")
    assert "its kernel failed to compile" in built.eager_calls.values()
    with pytest.raises(RuntimeError, match="LLVM rejects a kernel"):
        compiled(lambda x: x * 2 + 1)(torch.ones(3))


def test_explain_shows_the_cpus_plan_and_code():
    fn = lambda x: (x + 1).softmax(-1)
    report = fxfuse.explain(fn, (torch.empty(64, 512),), target="cpu")
    (kernel,) = report.kernels
    assert HOST.instructions.name in str(report) and report.bytes_moved == 2 * 64 * 512 * 4
    assert "softmax(-1)" in kernel.source and "@run" in kernel.source and "run:" in kernel.assembly
    with pytest.raises(Exception, match="needs CPU tensors"):
        fxfuse.explain(fn, (torch.empty(64, 512, device="meta"),), target="cpu")


def test_kernels_that_differ_only_in_their_tensors_are_written_once():
    layer = lambda a, b, scale: (a - b * scale).softmax(-1)
    fn = lambda x: [layer(*x[:2], 2), layer(x[3], x[2], 2), layer(*x[4:6], 3), layer(x[6], x[6], 2)]
    args = [torch.randn(3, 211) for _ in range(7)]
    with watching() as built, mock.patch.object(kernel, "plan_strips", wraps=kernel.plan_strips) as planned:
        found = compiled(fn)(args)
    torch.testing.assert_close(found, fn(args))
    assert (planned.call_count, len(built.kernels)) == (3, 4)
