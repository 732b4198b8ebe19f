"""compare's CUDA path. Run by test_meters.py, or: python -m tests.support.fake_cuda THIS_FILE

The allocator, streams, events and generated kernels are real. The stand-in has no CUPTI, so the profiler is
replaced by one that lists what reaches the driver, in the real one's types.
"""

import contextlib
import types

import pytest
import torch
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from fxfuse.tools.compare import meters
from tests.support.fake_cuda import gpu, launch_log  # noqa: F401
from tests.tools.backends import altered, compare, randn

KERNEL_MICROSECONDS = 7


@pytest.fixture(autouse=True)
def events(monkeypatch):
    events = []

    def record(name, device=DeviceType.CUDA):
        start = 100.0 * len(events)
        events.append(FunctionEvent(0, name, 0, start, start + KERNEL_MICROSECONDS, device_type=device))

    @contextlib.contextmanager
    def profile(activities):
        events.clear()
        yield types.SimpleNamespace(events=lambda: events)

    def launched(launch, *rest, execute=gpu.execute):
        record("cuLaunchKernel", DeviceType.CPU)
        record(launch.binary.source.name)
        execute(launch, *rest)

    def flush(meter, flush=meters.Cuda.flush):
        record("reduce_kernel")
        flush(meter)

    marker = lambda *_: record("at::cuda::(anonymous namespace)::spin_kernel(long)")
    monkeypatch.setattr(gpu, "cudaLaunchKernel", marker)  # the only ATen kernel that gets here
    monkeypatch.setattr(gpu, "execute", launched)
    monkeypatch.setattr(meters.Cuda, "flush", flush)
    monkeypatch.setattr(torch.profiler, "profile", profile)
    monkeypatch.setattr(meters, "COPY_BYTES", 1 << 20)
    unseeded = lambda draw: lambda *args, generator=None, **keywords: draw(*args, **keywords)
    for name in ("rand", "randn"):  # the stand-in draws on the CPU
        monkeypatch.setattr(torch, name, unseeded(getattr(torch, name)))
    return events


def gate(x, y):
    return x.sigmoid() * y + 1


@pytest.mark.parametrize("backward", [False, True])
def test_a_gpu_comparison_has_every_figure(backward, tmp_path):
    x, y = (randn(32, 32).to("cuda:1").requires_grad_() for _ in range(2))
    state = torch.cuda.get_rng_state(1)
    arms = {"fxfuse": {"backend": "fxfuse", "options": {"on_error": "raise"}}, "wrong": altered(torch.neg)}
    result = compare(gate, (x, y), arms, backward=backward)
    own, launches = result["fxfuse"], 1 + backward
    assert own.correct and not own.notes and result["wrong"].wrong
    assert own.profile.launches == own.plan.launches == launches
    assert own.profile.seconds == pytest.approx(launches * KERNEL_MICROSECONDS * 1e-6)
    assert {kernel.name for kernel in own.profile.kernels} == {step.name for step in own.plan.steps}
    assert x.nbytes <= own.peak_bytes <= result["eager"].peak_bytes
    assert result.setup.copy_rate == pytest.approx(2 * meters.COPY_BYTES / 1e-5)  # events are 10 us apart
    assert result.setup.least_bytes == (6 if backward else 3) * x.nbytes
    assert "GPU: Stand-in H100" in str(result) and "% of copy" in str(result)
    assert torch.equal(state, torch.cuda.get_rng_state(1))
    result.save(tmp_path / "report.html")
    assert "us measured" in (tmp_path / "report.html").read_text()


def test_a_replayed_graph_is_timed_and_claims_no_peak_memory():
    x, before = randn(32, 32).cuda(), gpu.replays
    arm = compare(gate, (x, x + 1), {"a": {"backend": "fxfuse", "mode": "reduce-overhead"}}, plan=False)["a"]
    assert arm.correct and gpu.replays - before > len(arm.samples)
    assert arm.profile.launches == 1 and arm.peak_bytes is None


def test_a_profiler_that_sees_nothing_costs_only_the_gpu_times(monkeypatch):
    monkeypatch.setattr(meters, "launch_marker", lambda: None)
    x = torch.arange(8.0).cuda()
    result = compare(lambda x: x.mul_(2), (x,), ["aot_eager"])
    assert result["aot_eager"].speedup and result["aot_eager"].profile is None
    assert "no GPU times" in str(result) and torch.equal(x.cpu(), torch.arange(8.0))
