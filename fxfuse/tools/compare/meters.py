"""The instruments of each kind of device."""

from __future__ import annotations

import itertools
import platform
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fxfuse._compat.measuring import MARKER, cpu_peak_bytes, launch_marker
from fxfuse.tools.compare.result import KernelTime, Profile

CPU_FLUSH_BYTES = 4 << 20  # for each thread: twice the L2 of a server core
COPY_BYTES = 1 << 30  # 20 times an H100's L2
COPIES = 10


class Cpu:
    device = torch.device("cpu")

    def __init__(self) -> None:
        elements = CPU_FLUSH_BYTES * torch.get_num_threads() // 4
        self._filler = torch.ones(elements, dtype=torch.float32, device="cpu")

    def hardware(self) -> str:
        info = Path("/proc/cpuinfo")
        named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
        return f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"

    def wait(self) -> None:
        pass

    def flush(self) -> None:
        """Push the program's data out of L2, by reading: dirty lines would be written back on its time."""
        self._filler.sum()
        self.wait()

    def seconds(self, call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        result = call()
        self.wait()
        elapsed = time.perf_counter() - start
        del result  # off the clock
        return elapsed

    def peak_bytes(self, call: Callable[[], Any]) -> int:
        return cpu_peak_bytes(call)

    def copy_rate(self) -> float | None:
        return None


class Cuda(Cpu):
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._properties = torch.cuda.get_device_properties(device)
        elements = self._properties.L2_cache_size  # so four times its bytes
        self._filler = torch.ones(elements, dtype=torch.float32, device=device)

    def hardware(self) -> str:
        return f"{self._properties.name}, {self._properties.total_memory / 2**30:.0f} GiB"

    def wait(self) -> None:
        torch.cuda.synchronize(self.device)

    def peak_bytes(self, call: Callable[[], Any]) -> int:
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_allocated(self.device)
        self.seconds(call)
        return torch.cuda.max_memory_allocated(self.device) - before

    def copy_rate(self) -> float:
        size = min(COPY_BYTES, torch.cuda.mem_get_info(self.device)[0] // 4) // 4
        generator = torch.Generator(self.device)  # random data, since zeros can move faster
        source = torch.rand(size, dtype=torch.float32, device=self.device, generator=generator)
        target, stream = torch.empty_like(source), torch.cuda.current_stream(self.device)
        events = []
        for _ in range(COPIES + 1):  # the first is a warm-up, and lets the host get ahead
            target.copy_(source)
            events.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
        self.wait()
        milliseconds = statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))
        return 2 * source.nbytes / (milliseconds / 1e3)

    def marked(self, call: Callable[[], Any]) -> float:
        """Like `seconds`, between two markers that tell the call's kernels from the flush's in a trace."""
        with torch.cuda.device(self.device):
            launch_marker()
            self.wait()
            elapsed = self.seconds(call)
            launch_marker()
            self.wait()
        return elapsed

    def trace(self, work: Callable[[], Any]) -> list[list[Activity]]:
        """What the GPU did between each pair of markers, while `work` ran."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            work()
        return between_markers(
            Activity(event.time_range.start / 1e6, event.time_range.end / 1e6, event.name)
            for event in profiler.events() or ()
            if event.device_type == torch.autograd.DeviceType.CUDA
            and not (event.is_user_annotation or event.name.endswith(" Sync"))
        )


class Activity(NamedTuple):
    """A kernel, a copy or a fill."""

    start: float
    end: float
    name: str


def between_markers(activities: Iterable[Activity]) -> list[list[Activity]]:
    runs: list[list[Activity]] = [[]]
    for activity in sorted(activities):
        if MARKER in activity.name:
            runs.append([])
        else:
            runs[-1].append(activity)
    return runs[1:-1:2]


def profile_of(calls: Sequence[list[Activity]]) -> Profile:
    times: dict[str, list[float]] = defaultdict(list)
    for start, end, name in itertools.chain(*calls):
        times[name].append(end - start)
    count = len(calls)
    kernels = [KernelTime(name, len(each) / count, sum(each) / count) for name, each in times.items()]
    kernels.sort(key=lambda kernel: -kernel.seconds)
    return Profile([_busy(call) for call in calls], statistics.median_low(map(len, calls)), kernels)


def _busy(activities: list[Activity]) -> float:
    """The time in which anything ran. Kernels on different streams overlap."""
    total, reached = 0.0, float("-inf")
    for start, end, _ in activities:
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def meter_for(tensors: Iterable[torch.Tensor]) -> Cpu:
    devices = {tensor.device for tensor in tensors if not tensor.is_cpu}
    if any(device.type == "meta" for device in devices):
        raise ValueError("meta tensors have no values to check or time; fxfuse.explain plans with them")
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        names = ", ".join(sorted(map(str, devices)))
        raise ValueError(f"compare times the CPU or one CUDA device, not {names}")
    return Cuda(*devices) if devices else Cpu()
