"""The `autotune` option: a first call times a few tiles for each launch, and the fastest is remembered."""

import functools
import logging
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from fxfuse import cache
from fxfuse._compat.cuda import current_stream, is_capturing, unobserved
from fxfuse.backends.triton.build import Binary, build, toolchain
from fxfuse.backends.triton.codegen.kernel import TritonKernel
from fxfuse.backends.triton.gpu import Gpu
from fxfuse.backends.triton.launch import cuda
from fxfuse.backends.triton.launch.table import PointerTable, TensorTable
from fxfuse.backends.triton.platforms import on_device
from fxfuse.backends.triton.source import KernelSource
from fxfuse.backends.triton.tiling.packing import TritonLaunch
from fxfuse.errors import BuildError
from fxfuse.ir.backend import Platform
from fxfuse.ir.launches import Launch, RenderedKernel

log = logging.getLogger(__name__)

# Both are judgement, not yet measured on a GPU.
ROUNDS = 9
MARGIN = 0.98  # a candidate must beat the first by this much, so that noise doesn't choose


class Autotuner:
    # Factors of the default's warps, and of its largest free block.
    scales: Sequence[tuple[float, float]] = ((2, 1), (0.5, 1), (1, 2), (1, 0.5), (2, 2), (2, 4))

    def __init__(
        self, launches: Mapping[int, Any], render: Callable[[Launch], Any], device: torch.device, gpu: Gpu
    ) -> None:
        self.launches, self.render, self.device, self.gpu = launches, render, device, gpu
        self.candidates = {at: list(self.alternatives(launch)) for at, launch in launches.items()}
        self.winners: dict[Launch, RenderedKernel] = {}
        build([each.source for found in self.candidates.values() for each in found], gpu.capability)

    def alternatives(self, launch: TritonLaunch) -> Iterator[TritonKernel]:
        """The cost model's choice, and then those near it that take the same arguments."""
        yield (default := self.render(launch))
        tiles = [replace(member, warps=launch.warps) for member in launch.members]
        for warps, block in self.scales:
            members = tuple(filter(None, (tile.neighbour(warps, block) for tile in tiles)))
            if len(members) == len(tiles):
                other = self.render(TritonLaunch(members, members[0].warps))
                if (other.arguments, other.source.params) == (default.arguments, default.source.params):
                    yield other

    def platform(self) -> Platform:
        def launch(at: int, _: str, args: list[str]) -> str:
            grids = ", ".join(str(each.grid) for each in self.candidates[at])
            return f"_kernel{at}([{grids}], {', '.join(args)})"

        bare = on_device(self.device)
        kernels = {f"_kernel{at}": functools.partial(self.launch, at) for at in self.launches}
        return replace(bare, namespace={**bare.namespace, **kernels, "_table": TensorTable}, launch=launch)

    def choose(self, at: int, grids: list[int], args: Sequence[Any]) -> int:
        sources = [each.source for each in self.candidates[at]]
        return fastest(list(zip(sources, grids)), args, self.device)

    def launch(self, at: int, grids: list[int], *args: Any) -> None:
        best = self.choose(at, grids, args)
        self.winners[self.launches[at]] = winner = self.candidates[at][best]
        (binary,) = build([winner.source], self.gpu.capability)
        assert isinstance(binary, Binary)
        stream, table = current_stream(self.device.index), PointerTable(self.device)

        def passed(x: Any) -> Any:
            if isinstance(x, TensorTable):
                return table.address(stream, tuple(map(passed, x.entries)))
            return x.data_ptr() if isinstance(x, torch.Tensor) else x

        cuda.launcher(binary, self.device.index)(grids[best], stream, *map(passed, args))


def fastest(candidates: Sequence[tuple[KernelSource, int]], args: Sequence[Any], device: torch.device) -> int:
    """The index of the fastest (source, grid). The first is the default, and wins when none can be timed.

    `args` are as for the interpreter, but on `device`: tensors, numbers and `Table`s. Kernels run on copies.
    """
    with cuda.on_device(device.index), unobserved():
        if len(candidates) == 1:
            return 0
        gpu = torch.cuda.get_device_properties(device)
        capability = gpu.major * 10 + gpu.minor
        machine = gpu.name, gpu.multi_processor_count, toolchain(capability)
        key = repr((*machine, list(candidates), _form(args)))
        if (remembered := cache.read("tuning", key)) is not None:
            return int(remembered)
        if is_capturing():
            return 0
        try:
            times = timings(candidates, args, device)
        except torch.OutOfMemoryError:
            log.info("%s was not tuned: no memory for copies of its arguments", candidates[0][0].name)
            return 0
    winner = min(times, key=lambda index: times[index] * (1 if index else MARGIN), default=0)
    log.debug("%s: candidate %d of %s ms", candidates[0][0].name, winner, times)
    cache.write("tuning", key, b"%d" % winner)
    return winner


def timings(
    candidates: Sequence[tuple[KernelSource, int]], args: Sequence[Any], device: torch.device
) -> dict[int, float]:
    """Milliseconds by index, for the candidates that can be built and loaded."""
    gpu, launches = torch.cuda.get_device_properties(device), {}
    for index, binary in enumerate(build([source for source, _ in candidates], gpu.major * 10 + gpu.minor)):
        try:
            if isinstance(binary, Binary):
                launches[index] = cuda.launcher(binary, device.index), candidates[index][1]
        except BuildError as error:
            log.info("not timed: %s", error)
    return _time(launches, args, device)


def _form(arg: Any) -> Any:
    """What the time depends on, of a value or a list of them."""
    if isinstance(arg, torch.Tensor):
        return tuple(arg.shape), arg.stride()
    if isinstance(arg, TensorTable | Sequence):
        return [_form(entry) for entry in (arg.entries if isinstance(arg, TensorTable) else arg)]
    return None if isinstance(arg, float) else arg


def _time(
    launches: dict[int, tuple[cuda.Launcher, int]], args: Sequence[Any], device: torch.device
) -> dict[int, float]:
    """Median milliseconds, taken in turn so that a drifting clock speed favours none."""
    copies: dict[int, tuple[torch.UntypedStorage, torch.UntypedStorage]] = {}
    tables: list[torch.Tensor] = []

    def moved(arg: Any) -> Any:
        if isinstance(arg, TensorTable):
            tables.append(torch.tensor(list(map(moved, arg.entries)), dtype=torch.int64, device=device))
            return tables[-1].data_ptr()
        if not isinstance(arg, torch.Tensor):
            return arg
        storage = arg.untyped_storage()  # whole, which keeps aliases and offsets
        if storage.data_ptr() not in copies:
            copies[storage.data_ptr()] = storage.clone(), storage
        return copies[storage.data_ptr()][0].data_ptr() + arg.storage_offset() * arg.element_size()

    values, stream = [moved(arg) for arg in args], current_stream(device.index)
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size
    flush = torch.empty(2 * l2_bytes, dtype=torch.uint8, device=device)
    events: dict[int, list[Any]] = {index: [] for index in launches}
    for _ in range(ROUNDS):
        for index, (launch, grid) in launches.items():
            for copy, original in copies.values():  # a kernel may overwrite what it reads, even its indices
                copy.copy_(original)
            flush.zero_()  # empties the cache, and keeps the GPU busy while the host launches
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            launch(grid, stream, *values)
            end.record()
            events[index].append((start, end))
    torch.cuda.current_stream(device).synchronize()
    return {index: statistics.median(a.elapsed_time(b) for a, b in pairs) for index, pairs in events.items()}
