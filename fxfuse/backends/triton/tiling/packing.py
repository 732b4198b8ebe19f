"""Lets independent kernels share a launch. Those that differ only in buffers and sizes are a family."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from itertools import chain

from fxfuse.backends.triton.gpu import Gpu
from fxfuse.backends.triton.tiling.choose import choose_tile
from fxfuse.backends.triton.tiling.tile import USUAL_WARPS, WARP, TritonTile
from fxfuse.ir.expr import Expr, walk
from fxfuse.ir.launches import Launch
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.steps import Kernel
from fxfuse.ir.traffic import traffic

MOST_FAMILIES = 8  # Judged: in one launch, where the largest decides the registers of them all
MOST_DIRECT = 4  # Judged: kernels of a family that get parameters of their own; more are found in a table
MOST_POINTERS = 96  # Judged: parameters of one launch
BRIEF_LAUNCHES = 2  # Judged: a family that takes less time than so many may run with another's warps
BRIEF_PER_THREAD = 32  # Judged: with more elements, it would take more registers than most kernels do


@dataclass(frozen=True, eq=False)
class TritonLaunch(Launch):
    members: tuple[TritonTile, ...]
    warps: int


class TritonPacker:
    def __init__(self, gpu: Gpu, specialization: Specialization) -> None:
        self.gpu = gpu
        self.tiled = functools.cache(lambda kernel: choose_tile(kernel, gpu, specialization))

    def is_brief(self, family: list[Kernel]) -> bool:
        return sum(map(traffic, family)) < self.gpu.launch_bytes * BRIEF_LAUNCHES

    def warps(self, family: list[Kernel]) -> int:
        return max(self.tiled(kernel).warps for kernel in family)

    def fewest_warps(self, family: list[Kernel]) -> int:
        tiles = map(self.tiled, family)
        return max(min(each.warps, each.elements // (WARP * BRIEF_PER_THREAD)) for each in tiles)

    def pack(
        self, due: list[Kernel], optional: list[Kernel], worth_a_launch: Callable[[list[Kernel]], bool]
    ) -> list[tuple[Launch, list[Kernel]]]:
        """Launches for all the kernels that are due, with the optional ones that fit in."""
        families: dict[Hashable, list[Kernel]] = defaultdict(list)
        for kernel in due + optional:
            families[_signature(self.tiled(kernel)) if len(due + optional) > 1 else None].append(kernel)
        required = set(due)
        packs: list[tuple[int, list[list[Kernel]]]] = []

        def rank(family: list[Kernel]) -> tuple[bool, bool, int]:
            """The first open launches, and choose their warps. The last can join nearly any."""
            warps = self.warps(family)
            return required.isdisjoint(family), self.is_brief(family) and warps <= USUAL_WARPS, -warps

        for family in sorted(families.values(), key=rank):
            warps, brief = self.warps(family), self.is_brief(family)
            for host_warps, host in packs:
                fits = len(host) < MOST_FAMILIES and sum(map(self.pointers, [*host, family])) <= MOST_POINTERS
                if fits and (warps == host_warps or (brief and host_warps >= self.fewest_warps(family))):
                    host.append(family)
                    break
            else:
                if not required.isdisjoint(family) or worth_a_launch(family):
                    packs.append((warps, [family]))
        return [(self.launch(host, warps), list(chain(*host))) for warps, host in packs]

    def launch(self, families: list[list[Kernel]], warps: int) -> TritonLaunch:
        members = chain(*map(self.alike, families))
        # With more warps than its tile was made for, some may repeat the loads of others.
        tiles = (replace(each, loads_once=each.loads_once and each.warps >= warps) for each in members)
        return TritonLaunch(tuple(tiles), warps)

    def pointers(self, family: list[Kernel]) -> int:
        kernel = family[0]
        return len({*kernel.reads, *kernel.writes}) * (len(family) if len(family) <= MOST_DIRECT else 1)

    def alike(self, family: list[Kernel]) -> list[TritonTile]:
        """A family in a table has one body, so all take the tile of the largest."""
        members = [self.tiled(kernel) for kernel in family]
        if len(members) <= MOST_DIRECT:
            return members
        largest = max(members, key=lambda member: traffic(member.kernel))
        return [
            replace(
                member,
                dims=tuple(replace(own, block=dim.block) for own, dim in zip(member.dims, largest.dims)),
                loads_once=largest.loads_once,
                ragged_end=member.ragged_end and largest.ragged_end,
                tabled=True,
            )
            for member in members
        ]


def _signature(tiled: TritonTile) -> Hashable:
    """Equal for the kernels of a family."""
    device = tiled.kernel.stores[0].buffer.device
    nodes = walk(tiled.kernel.roots)
    number = {x: position for position, x in enumerate(nodes)}
    place = {each: (at, rank) for at, dim in enumerate(tiled.dims) for rank, each in enumerate(dim.axes)}

    def detail(x: Expr) -> Hashable:
        if x.op in ("const", "host"):
            return repr(x.attr)
        if x.op == "load":
            return x.attr if x.attr.device != device else None
        return x.attr[0] if x.op == "reduce" else place.get(x)

    dims = tuple((dim.role, dim.block if dim.role == "persistent" else None) for dim in tiled.dims)
    return dims, *((x.op, x.dtype, detail(x), *map(number.__getitem__, x.args)) for x in nodes)
