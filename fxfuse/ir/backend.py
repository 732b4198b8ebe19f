"""All that the shared stages ask of a back end."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch

from fxfuse.ir.buffers import Value
from fxfuse.ir.expr import Expr
from fxfuse.ir.launches import Launch, RenderedKernel
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.steps import Kernel

# Ops traced under `torch.fx.traceback.annotate({WORTH_A_KERNEL: True})` ignore `fusion_threshold`.
WORTH_A_KERNEL = "fxfuse_worth_a_kernel"
CPU_CALL_BYTES = 100_000  # what an eager call costs on a CPU: an estimate, from 5 µs of dispatch at 20 GB/s
Boxed = Callable[[list[Any]], Any]  # takes a list of arguments, and empties it


@dataclass(frozen=True)
class Platform:
    """How a host function allocates and launches, as Python source."""

    namespace: Mapping[str, Any] = field(default_factory=dict)  # `_empty`, and whatever the statements name
    # From a command's position, grid and arguments, to a statement.
    launch: Callable[[int, str, list[str]], str] = lambda at, grid, args: (
        f"_kernel{at}({', '.join([grid, *args])})"
    )
    table: Callable[[int, str], str] = lambda at, entries: f"_table(({entries}))"
    by_address: bool = False  # kernels take addresses, not tensors
    enter: Sequence[str] = ()
    leave: Sequence[str] = ()


class Packer(Protocol):
    def pack(
        self, due: list[Kernel], optional: list[Kernel], worth_a_launch: Callable[[list[Kernel]], bool]
    ) -> list[tuple[Launch, list[Kernel]]]:
        """Tile the kernels that are due, and group them into launches with those `optional` ones that fit."""


class Tuner(Protocol):
    winners: dict[Launch, RenderedKernel]

    def platform(self) -> Platform:
        """For one call, which times each launch's candidates and notes the winners."""


@dataclass(frozen=True)
class Backend:
    """This one generates no kernels, so it is never asked about any. Its `repr` is in the cache's key."""

    generates_kernels: ClassVar[bool] = False
    sector_bytes: ClassVar[int]  # the least that the memory moves at a time
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    like_cuda: bool = False  # give CUDA eager's bits where they differ from CPU eager's
    fast: bool = False  # numerics="fast"

    def fuses_on(self, device: torch.device) -> bool:
        return self.generates_kernels and device == self.device

    # Costs and limits

    @property
    def call_bytes(self) -> float:
        """The bytes that could be moved in the time that one more launch or eager call takes."""
        return CPU_CALL_BYTES

    def seconds(self, kernel: Kernel) -> float:
        """An estimate of its time, by which fusion chooses."""
        raise NotImplementedError

    def row_fits(self, kernel: Kernel, row: frozenset[Expr], elements: int) -> bool:
        """Whether it can hold a row of this length while it reduces along the `row` axes."""
        raise NotImplementedError

    def count_parts(
        self, kernel: Kernel, over: frozenset[Expr], row: frozenset[Expr] | None, launches: int
    ) -> int:
        """How many programs should share each result of a reduction, if that costs `launches` more."""
        raise NotImplementedError

    # From kernels to code

    def packer(self, specialization: Specialization) -> Packer:
        raise NotImplementedError

    def render(
        self, launch: Launch, overwriting: Collection[Value], specialization: Specialization
    ) -> RenderedKernel:
        """`overwriting` are the buffers whose memory the launch also reads, under another name."""
        raise NotImplementedError

    # Running it

    def load(self, kernels: Mapping[int, RenderedKernel]) -> Platform:
        """Build the kernels, which are by the position of their commands. Raises LoadError."""
        return Platform()

    def tuner(
        self, launches: Mapping[int, Launch], render: Callable[[Launch], RenderedKernel]
    ) -> Tuner | None:
        """For the `autotune` option, if there is anything to time."""
        return None

    def replayed(self, run: Boxed, mutated: Sequence[int], static: Sequence[int]) -> Boxed:
        """For the `cudagraphs` option. Both lists are of arguments: those written to, and the parameters."""
        return run


NO_KERNELS = Backend()
