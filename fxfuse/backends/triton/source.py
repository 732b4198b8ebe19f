"""What code generation hands to the runtime."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Param:
    """A run-time parameter of a kernel."""

    name: str
    type: str  # as in a Triton signature: "*bf16", "*i1", "i32", "i64", "fp32", "fp64"
    multiple_of_16: bool = False  # promised of the address, or of the integer


@dataclass(frozen=True)
class KernelSource:
    """Everything that decides one compiled kernel. Equal sources share a binary."""

    name: str  # of the @triton.jit function to launch, always on a one-dimensional grid
    text: str  # a whole module: imports, helper functions and the kernel
    params: tuple[Param, ...]
    constants: tuple[tuple[str, int], ...]  # the tl.constexpr parameters, which follow the others
    warps: int
    fast: bool = False  # may contract into FMA and flush denormals
    asserts: bool = False  # holds a tl.device_assert that must be kept
    scatters: bool = False  # stores at computed indices, which may repeat
    never_contracts: bool = False  # even if it is fast
