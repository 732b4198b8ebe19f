"""All that the shared stages ask of a back end."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch

from fxfuse.ir.buffers import Buffer, Value
from fxfuse.ir.hardware import DEFAULT_HARDWARE, Hardware
from fxfuse.ir.launches import Launch, RenderedKernel
from fxfuse.ir.specialization import Specialization
from fxfuse.ir.steps import Call, Kernel

# Ops traced under `torch.fx.traceback.annotate({WORTH_A_KERNEL: True})` ignore `fusion_threshold`.
WORTH_A_KERNEL = "fxfuse_worth_a_kernel"
# Ops that have one value for this mark stand for a single op of the user's, as a decomposition's parts do.
SAME_OP = "fxfuse_same_op"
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
    allocator: Callable[[Buffer], str] = lambda buffer: "_empty"  # the name of the function to call
    substitute: Callable[[Any, Call], Any] = lambda op, call: op  # what to call for this form of a call's op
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
    runs_triton: ClassVar[bool] = False  # a rule's replacement may launch a Triton kernel
    needs_alignment: ClassVar[bool] = True  # its code depends on which addresses and strides are aligned
    # It runs a store that combines for one element after another. Otherwise no two may have one address.
    scatters_in_order: ClassVar[bool] = False
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    like_cuda: bool = False  # give CUDA eager's bits where they differ from CPU eager's
    fast: bool = False  # numerics="fast"

    def fuses_on(self, device: torch.device) -> bool:
        return self.generates_kernels and device == self.device

    # Costs and limits

    @property
    def hardware(self) -> Hardware:
        return DEFAULT_HARDWARE

    def count_parts(self, kernel: Kernel, launches: int) -> int:
        """Into how many parts a reduction should be split, if that costs `launches` more launches."""
        raise NotImplementedError

    def dropout_threads(self, dtype: torch.dtype, width: int) -> int:
        """How many threads eager's CUDA dropout has, if a kernel can draw just what they do. Else 0."""
        return 0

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

    def interpret(self, kernel: Any, grid: Any, args: tuple, kwargs: dict[str, Any]) -> None:
        """Run, on CPU tensors, a Triton kernel that a user's rule launches."""
        raise NotImplementedError


NO_KERNELS = Backend()
