"""The `autotune` option: a first call times a few tiles for each launch, on copies of its real arguments."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from fxfuse.codegen.host import Platform
from fxfuse.codegen.kernel import Generated
from fxfuse.compiler import Plan
from fxfuse.runtime import cuda
from fxfuse.runtime.autotune import fastest
from fxfuse.runtime.build import Binary, build
from fxfuse.runtime.platforms import conform
from fxfuse.runtime.table import PointerTable, Table
from fxfuse.schedule.launches import Launch
from fxfuse.schedule.tile import neighbours
from fxfuse.target import Target


class Tuner:
    # Factors of the default's warps, and of its largest free block.
    scales: Sequence[tuple[float, float]] = ((2, 1), (0.5, 1), (1, 2), (1, 0.5), (2, 2), (2, 4))

    def __init__(self, plan: Plan, target: Target) -> None:
        self.plan, self.target = plan, target
        self.launches = {
            at: each for at, each in enumerate(plan.program.commands) if isinstance(each, Launch)
        }
        self.candidates = {at: list(self.alternatives(launch)) for at, launch in self.launches.items()}
        self.winners = dict(plan.kernels)
        build([each.source for found in self.candidates.values() for each in found], target.gpu.capability)

    def alternatives(self, launch: Launch) -> Iterator[Generated]:
        """The cost model's choice, and then those near it that take the same arguments."""
        default = self.plan.kernels[launch]
        yield default
        tiles = (replace(member, warps=launch.warps) for member in launch.members)
        for members in zip(*(neighbours(each, self.scales) for each in tiles)):
            if None not in members:
                other = self.plan.written(Launch(members, members[0].warps))
                if (other.arguments, other.source.params) == (default.arguments, default.source.params):
                    yield other

    def platform(self) -> Platform:
        def launch(at: int, _: str, args: list[str]) -> str:
            grids = ", ".join(str(each.grid) for each in self.candidates[at])
            return f"_kernel{at}([{grids}], {', '.join(args)})"

        namespace: dict[str, Any] = {
            f"_kernel{at}": functools.partial(self.launch, at) for at in self.launches
        }
        namespace |= {"_empty": cuda.empty_strided, "_conform": conform, "_Table": Table}
        return Platform(namespace, launch, lambda at, entries: f"_Table(({entries}))", by_address=False)

    def choose(self, at: int, grids: list[int], args: Sequence[Any]) -> int:
        sources = [each.source for each in self.candidates[at]]
        return fastest(list(zip(sources, grids)), args, self.target.device)

    def launch(self, at: int, grids: list[int], *args: Any) -> None:
        device, candidates = self.target.device, self.candidates[at]
        best = self.choose(at, grids, args)
        self.winners[self.launches[at]] = candidates[best]
        (binary,) = build([candidates[best].source], self.target.gpu.capability)
        assert isinstance(binary, Binary)
        stream, table = cuda.current_stream(device.index), PointerTable(device)

        def passed(x: Any) -> Any:
            if isinstance(x, Table):
                return table.address(stream, tuple(map(passed, x.entries)))
            return x.data_ptr() if isinstance(x, Tensor) else x

        cuda.launcher(binary, device.index)(grids[best], stream, *map(passed, args))

    def tuned(self) -> Plan:
        return replace(self.plan, kernels=self.winners)
