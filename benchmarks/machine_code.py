"""fxfuse's machine code beside Inductor's, built for an H100. This needs no GPU, and times nothing.

python -m benchmarks.machine_code [CASE ...] [--kernels]
"""

from __future__ import annotations

import argparse
import re
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves
from tqdm import tqdm

import fxfuse
from benchmarks import plan, sass, sectors
from benchmarks.cases import CASES, select
from fxfuse.backends.triton.build import Binary, build
from fxfuse.backends.triton.codegen.kernel import TritonKernel, write_kernel
from fxfuse.backends.triton.gpu import H100, SECTOR
from fxfuse.backends.triton.tiling.packing import TritonLaunch
from fxfuse.backends.triton.tiling.tile import WARP
from fxfuse.ir.buffers import Buffer
from fxfuse.ir.launches import ArgumentTable, Pointer, Scalar
from fxfuse.ir.sizes import hint, symbols_of
from fxfuse.ir.steps import Graph
from fxfuse.schedule.specialization_keys import SpecializationKeys
from fxfuse.tools.compare.formats import markdown_table
from fxfuse.tools.compare.tables import Table


@dataclass(frozen=True)
class Launched:
    name: str
    registers: int
    spills: int
    warps: int
    shared: int
    parts: list[sass.Work]
    sectors: float
    wanted: float  # bytes

    def total(self, key: str) -> float:
        return sum(getattr(part, key) for part in self.parts)


def ours(name: str) -> Iterator[Launched]:
    """Kernels that share a launch are counted one by one, as a program runs only one of them."""
    case = CASES[name]
    report = fxfuse.explain(*case.make("meta"), backward=case.train)
    kernels = iter(report.kernels)
    build([kernel.compiled_from for kernel in report.kernels], H100.capability)
    for program in report.programs:
        specialization_keys = SpecializationKeys.of(program.graph)
        specialization = specialization_keys.specialization(specialization_keys.traced_key())
        for launch, kernel in zip(
            (each for each in program.commands if isinstance(each, TritonLaunch)), kernels
        ):
            alone = [
                write_kernel(TritonLaunch((each,), launch.warps), (), specialization, False)
                for each in launch.members
            ]
            sources = [each.source for each in alone] if len(alone) > 1 else [kernel.compiled_from]
            # All but the last program take the branch that has no mask.
            sources = [
                replace(each, text=re.sub("if pid < COLS //.*", "if True:", each.text)) for each in sources
            ]
            parts = []
            for member, binary in zip(launch.members, build(sources, H100.capability)):
                trips = -(-hint(member.loop.size) // member.loop.block) if member.loop else 1
                parts.append(sass.work(binary.sass, hint(member.programs) * launch.warps * WARP, trips))
            used = kernel.registers, kernel.spills, launch.warps, kernel.binary.shared
            touched = _sectors(write_kernel(launch, (), specialization, False), kernel.binary, program.graph)
            yield Launched(kernel.name, *used, parts, *touched)


def _sectors(generated: TritonKernel, binary: Binary, graph: Graph) -> tuple[float, float]:
    tensors = sectors.Tensors()
    given = (size for each in graph.inputs if isinstance(each, Buffer) for size in each.sizes + each.strides)
    symbols = {symbol.text: symbol.hint for size in given for symbol in symbols_of(size)}

    def value(argument: Pointer | Scalar | ArgumentTable) -> int:
        if isinstance(argument, ArgumentTable):
            return tensors.address("table", list(map(value, argument.entries)))
        if isinstance(argument, Pointer):
            return tensors.address(argument.buffer.storage) + argument.offset * argument.buffer.dtype.itemsize
        return 0 if argument.dtype.is_floating_point else eval(argument.source, {}, symbols)

    arguments = list(map(value, generated.arguments))
    return sectors.count(binary.ptx, (hint(generated.grid), 1, 1), arguments, binary.shared, tensors)


def theirs(found: dict[str, Any]) -> Iterator[Launched]:
    """Of the configurations that Inductor would time, the one with the fewest instructions and no spills."""
    for configurations in found["launches"]:
        launched = (Launched(**each | {"parts": [sass.work(*each["parts"][0])]}) for each in configurations)
        yield min(launched, key=lambda each: (each.spills > 0, each.total("instructions")))


@dataclass(frozen=True)
class Side:
    launches: list[Launched]
    elements: int

    @property
    def main(self) -> Launched:
        return max(self.launches, key=lambda each: each.total("nbytes"))

    def total(self, key: str) -> float:
        return sum(each.total(key) for each in self.launches)

    @property
    def waste(self) -> float:
        """Bytes in the sectors that its warps touch, over the bytes that they want."""
        return (
            SECTOR * sum(each.sectors for each in self.launches) / sum(each.wanted for each in self.launches)
        )


COLUMNS: dict[str, Callable[[Side], str]] = {
    "instructions": lambda side: f"{side.total('instructions') / side.elements:.1f}",
    "access width": lambda side: f"{side.total('nbytes') / side.total('accesses'):.1f}",
    "sectors": lambda side: f"{side.waste:.2f}",
    "registers": lambda side: str(side.main.registers),
    "occupancy": lambda side: f"{sass.occupancy(side.main.registers, side.main.warps, side.main.shared):.0%}",
    "spills": lambda side: str(max(each.spills for each in side.launches)),
}


def elements(name: str) -> int:
    """Of the larger of the arguments and the results."""
    fn, args = CASES[name].make("meta")
    count = lambda tree: sum(x.numel() for x in tree_leaves(tree) if isinstance(x, Tensor))
    return max(count(args), count(fn(*args)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.machine_code", description=__doc__.split("\n")[0])
    parser.add_argument("cases", nargs="*", default=["workloads"], help="names, patterns or sets")
    parser.add_argument("--kernels", action="store_true", help="also list each launch")
    given = parser.parse_args()
    try:
        names = select(given.cases)
    except ValueError as error:
        parser.error(str(error))
    inductor = plan.from_inductor("machine_code_worker", names, fresh=False)
    rows = {}
    for name in tqdm(names, leave=False):
        if "error" in inductor[name]:
            print(f"{name}: no kernels from Inductor: {inductor[name]['error']}")
        elif all(both := (list(ours(name)), list(theirs(inductor[name])))):
            rows[name] = [Side(launches, elements(name)) for launches in both]
    gain = {name: b.total("instructions") / a.total("instructions") for name, (a, b) in rows.items()}
    pair = lambda show: lambda name: " / ".join(map(show, rows[name]))
    columns = {"case": str} | {title: pair(show) for title, show in COLUMNS.items()}
    print(markdown_table(Table.of("", sorted(rows, key=gain.__getitem__), columns)))
    mean = statistics.geometric_mean(gain.values() or [1])
    print(
        f"\nPairs are fxfuse / Inductor. Inductor executes {mean:.2f}x the instructions, as a geometric mean."
    )
    for name, sides in rows.items() if given.kernels else ():
        each = [Side([launched], side.elements) for side in sides for launched in side.launches]
        print(
            "",
            markdown_table(Table.of("", each, {name: lambda side: side.main.name[:50]} | COLUMNS)),
            sep="\n",
        )


if __name__ == "__main__":
    main()
