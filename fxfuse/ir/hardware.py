"""The one description of a device, with its costs. Whatever asks if something pays, asks this."""

from dataclasses import dataclass

from fxfuse.ir.expr import Expr
from fxfuse.ir.steps import Kernel


@dataclass(frozen=True)
class Hardware:
    """A back end extends it, and gives its own figures. All of these are estimates, and none is timed."""

    name: str = "a CPU"
    bandwidth: float = 20e9  # bytes a second, reads plus writes
    launch_seconds: float = 5e-6  # what one more launch or eager call adds
    sector_bytes: int = 64  # the least that the memory moves at a time

    has_quick_roots: bool = True  # `rsqrt` costs less than a division
    has_quick_gathers: bool = False  # scattered elements load from the cache almost as fast as a run of them

    # What arithmetic costs in a fused kernel. With no kernels it matters little, so these are an H100's.
    op_bytes: float = 0.02  # bytes that could be moved in the time of one op: most hides under the traffic
    free_terms: int = 8  # of a sum of products, two ops each: about 20 ops hide under a 16-bit store
    launch_terms: int = 1 << 21  # terms, read from the caches, that are added in the time of one launch

    @property
    def launch_bytes(self) -> int:
        """The bytes that could be moved in the time of one launch or eager call."""
        return round(self.launch_seconds * self.bandwidth)

    def seconds(self, kernel: Kernel) -> float:
        """An estimate of its time, by which fusion chooses."""
        raise NotImplementedError

    def row_fits(self, kernel: Kernel, row: frozenset[Expr], elements: int) -> bool:
        """Whether it can hold a row of this length while it reduces along the `row` axes."""
        raise NotImplementedError


DEFAULT_HARDWARE = Hardware()  # for eager calls alone, and for choices made before there is a back end
