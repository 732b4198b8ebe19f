import dataclasses
import errno
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fxfuse import cache
from fxfuse.backends.triton import build as building
from fxfuse.backends.triton import interpreter
from fxfuse.backends.triton.build import Binary, build
from fxfuse.errors import BuildError, ToolchainError
from tests.backends.triton.sources import kernel, scale

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(monkeypatch):
    """The names of the kernels that reach Triton."""
    compiler, names = building._compiler(), []
    real = compiler.compile_kernel
    monkeypatch.setattr(compiler, "compile_kernel", lambda s, c: names.append(s.name) or real(s, c))
    return names


def as_a_new_process(source):
    building._binary.cache_clear()
    return build([source], 90)[0]


@pytest.mark.parametrize("capability", [80, 90, 100])
def test_builds_with_no_gpu(capability):
    body = "i = tl.arange(0, 1024)\ntl.store(x + i, tl.load(x + i) + 1)"
    aligned, unaligned = build([kernel("x:*fp32:16", body), kernel("x:*fp32", body)], capability)
    assert f".target sm_{capability}" in aligned.ptx
    assert "LDG.E.128" in aligned.sass and "v4" not in unaligned.ptx
    assert 4 < aligned.registers < 64 and aligned.spills == 0


def test_kernels_that_differ_only_in_comments_are_built_once(compiles):
    first, second = build([kernel("x:*fp32", f"# model.py:{line}\ntl.store(x, 1.0)") for line in (3, 7)], 90)
    assert isinstance(first, Binary) and first is second and len(compiles) == 1


def test_spills_are_seen():
    body = "i = tl.arange(0, 65536)\nv = tl.load(x + i)\ntl.store(x + i, v - tl.max(v))"
    (binary,) = build([kernel("x:*fp32:16", body, warps=32)], 90)
    assert binary.spills > 0 and binary.shared > 0


def test_only_fast_kernels_contract_or_flush():
    body = "v = tl.load(x)\ntl.store(x, tl.floor(v * v + v))\ntl.store(x + 1, libdevice.sqrt_rn(v))"
    exact, fast = build([kernel("x:*fp32", body), kernel("x:*fp32", body, fast=True)], 90)
    assert "fma" not in exact.ptx and "mul.rn.f32" in exact.ptx and "ftz" not in exact.ptx
    assert "fma" in fast.ptx and "ftz" in fast.ptx


def test_asserts_are_kept_without_overflow_checks():
    source = kernel("n:i32", "tl.device_assert(n * n + 1 > 5, 'too small')")
    kept, dropped = build([source, dataclasses.replace(source, asserts=False)], 90)
    assert len(re.findall(r"call.uni\s+__assertfail", kept.ptx)) == 1 and "assertfail" not in dropped.ptx


def test_each_kernel_compiles_once(compiles, monkeypatch, tmp_path):
    first, second, again = build([scale("a"), scale("b"), scale("a")], 90)
    assert first is again is build([scale("a")], 90)[0] and second != first
    assert as_a_new_process(scale("a")) == first
    assert sorted(compiles) == ["a", "b"]
    build([scale("a")], 80)
    monkeypatch.setenv("DISABLE_LLVM_OPT", "1")
    build([scale("a")], 90)
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path / "cold"))
    build([scale("a")], 90)
    assert len(compiles) == 5


@pytest.mark.parametrize("harm", ["truncate", "flip", "share"])
def test_a_doubtful_entry_costs_a_recompile(harm, folder, compiles):
    good = as_a_new_process(scale())
    (entry,) = (folder / "kernels").iterdir()
    assert [path.stat().st_mode & 0o077 for path in (folder, entry.parent, entry)] == [0, 0, 0]
    data = entry.read_bytes()
    if harm == "share":
        entry.chmod(0o666)
    else:
        entry.write_bytes(data[:500] + (b"" if harm == "truncate" else bytes([data[500] ^ 1]) + data[501:]))
    assert as_a_new_process(scale()).shared == good.shared and len(compiles) == 2
    as_a_new_process(scale())
    assert len(compiles) == 2


def test_an_entry_under_another_name_is_a_miss(folder):
    cache.write("things", "one", b"1")
    (folder / "things" / cache.digest("one")).rename(folder / "things" / cache.digest("two"))
    assert cache.read("things", "two") is None


def test_a_full_or_unwritable_disk_costs_only_the_cache(folder, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", full)
        assert isinstance(as_a_new_process(scale()), Binary)
    assert not list((folder / "kernels").iterdir())
    (folder / "file").touch()
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(folder / "file" / "below"))
    assert isinstance(as_a_new_process(scale()), Binary)
    assert "tl.arange(0, 3)" in str(as_a_new_process(kernel("n:i32", "tl.arange(0, 3)")))


def test_a_failure_is_saved_as_a_script_and_spares_the_rest(tmp_path):
    error, binary = build([kernel("n:i32", "tl.arange(0, 3)", name="odd"), scale()], 90)
    assert isinstance(error, BuildError) and isinstance(binary, Binary)
    assert "kernel odd" in str(error) and "power of 2" in str(error)
    script = str(error).rpartition("run: python ")[2]
    environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}
    assert (
        "power of 2"
        in subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment).stderr
    )


def test_a_missing_toolchain_is_one_named_error(monkeypatch):
    old, same = build([scale("a"), scale("b")], 75)
    assert isinstance(old, ToolchainError) and old is same and "not 7.5" in str(old)
    (unknown,) = build([scale()], 990)
    assert isinstance(unknown, ToolchainError) and "sm_990" in str(unknown)
    monkeypatch.setitem(sys.modules, "triton", None)
    (missing,) = build([scale()], 90)
    assert isinstance(missing, ToolchainError) and "pip install triton" in str(missing)


def test_compiling_and_interpreting_at_the_same_time():
    body = "tl.store(x, tl.sum(tl.load(x + tl.arange(0, 4))) * K)"
    launch, count = interpreter.launcher(kernel("x:*fp32", body, K=2)), 0
    with ThreadPoolExecutor(1) as pool:
        binaries = pool.submit(build, [kernel("x:*fp32", body, K=k) for k in range(4)], 90)
        while not (count and binaries.done()):
            launch(1, x := torch.ones(4))
            assert x[0] == 8
            count += 1
    assert not [binary for binary in binaries.result() if not isinstance(binary, Binary)]
