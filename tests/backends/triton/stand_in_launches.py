"""What reaches the driver. Run by test_stand_in.py, or: python -m tests.support.fake_cuda THIS_FILE"""

import dataclasses
import weakref

import pytest
import torch

from fxfuse._compat.cuda import current_stream
from fxfuse.backends.triton.autotune import fastest
from fxfuse.backends.triton.build import build
from fxfuse.backends.triton.cudagraphs import replay
from fxfuse.backends.triton.launch import cuda
from fxfuse.backends.triton.launch.table import PointerTable
from fxfuse.errors import BuildError
from tests.backends.triton.sources import kernel, scale
from tests.gpu.test_runtime import DEVICE, increment, load, randn, scaled, wrap
from tests.support.fake_cuda import gpu, launch_log  # noqa: F401


def test_the_driver_gets_grid_block_shared_memory_stream_and_arguments():
    source = kernel(
        "x:*fp32 n:i64 f:fp32", "tl.store(x + tl.program_id(0), tl.sum(tl.arange(0, 512) + n) * f)", warps=8
    )
    with cuda.on_device(1), torch.cuda.stream(side := torch.cuda.Stream()):
        x = torch.empty(3, device="cuda")
        load(source, 1)(3, current_stream(1), x.data_ptr(), 2**33, 0.5)
    launch = gpu.launches[-1]
    assert (launch.device, launch.grid, launch.block) == (1, (3, 1, 1), (256, 1, 1))
    assert launch.stream == side.cuda_stream != 0 and launch.shared == launch.binary.shared > 0
    assert launch.args == [x.data_ptr(), 2**33, 0.5, 0, 0]


def test_an_empty_grid_never_reaches_the_driver():
    count = len(gpu.launches)
    scaled(randn(0))
    assert len(gpu.launches) == count


def test_a_binary_is_loaded_once_for_each_device():
    load(scale("once"))
    count = len(gpu.modules)
    load(scale("once"))
    assert len(gpu.modules) == count
    load(scale("once"), 1)
    assert len(gpu.modules) > count


def test_a_binary_that_the_driver_refuses_is_a_named_error():
    binary = dataclasses.replace(build([scale()], 90)[0], source=scale("absent"))
    with pytest.raises(BuildError, match=r"absent could not be loaded on cuda:0.*cuModuleGetFunction"):
        cuda.launcher(binary, 0)


def test_an_unchanged_table_is_not_uploaded_again():
    table, x = PointerTable(DEVICE), randn(1)
    count = gpu.copies
    for _ in range(3):
        increment(table, x)
    assert gpu.copies == count + 1


def test_a_replay_is_one_graph_launch_and_keeps_no_tensor_alive():
    call = wrap(lambda x, w: (scaled(scaled(x + w)),), static=[1])
    x, w = randn(4), randn(4)
    for _ in range(2):
        call(x, w)
    launches, replays = len(gpu.launches), gpu.replays
    call(x, w)
    assert (len(gpu.launches), gpu.replays) == (launches, replays + 1)
    references = weakref.ref(x), weakref.ref(w)
    del x, w
    assert [reference() for reference in references] == [None, None]


def test_recording_stops_at_the_memory_budget(monkeypatch, caplog):
    monkeypatch.setattr(replay, "MOST_MEMORY", 1e-6)
    call = wrap(lambda x: (x + 1,))
    for size in [4] * 3 + [5] * 3:
        call(randn(size))
    assert call.runs == 3 + 3 and "it has 1 already" in caplog.text


def test_each_stream_has_its_own_recording():
    call, x = wrap(lambda x: (scaled(x),)), randn(4)
    addresses = set()
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            for _ in range(3):
                call(x)
        addresses.add(gpu.launches[-1].args[0])
    assert call.runs == 6 and len(addresses) == 2


def test_the_fastest_wins_and_is_remembered(monkeypatch, tmp_path):
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path))
    times = {1: 1.0, 2: 0.99, 4: 0.5}
    monkeypatch.setattr(gpu, "milliseconds", lambda launch: times[launch.grid[0]])
    candidates, x = [(scale(block=512 // grid), grid) for grid in times], randn(516)[4:]
    assert fastest(candidates[:2], [x, x, 512, 2.0], DEVICE) == 0  # within the noise
    assert fastest(candidates, [x, x, 512, 2.0], DEVICE) == 2
    first, second = gpu.launches[-1].args[:2]
    assert first == second != x.data_ptr() and first % 512 == 16
    count = len(gpu.launches)
    assert fastest(candidates, [x, x, 512, 3.0], DEVICE) == 2 and len(gpu.launches) == count
