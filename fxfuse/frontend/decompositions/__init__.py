"""Composite ops as ordinary torch code. Results are converted and reshaped to the op's own afterwards."""

from fxfuse.frontend.decompositions import losses, norms, others, random, softmax  # noqa: F401
from fxfuse.frontend.decompositions.table import DECOMPOSITIONS, RANDOM_DECOMPOSITIONS, decompositions_for

__all__ = ["DECOMPOSITIONS", "RANDOM_DECOMPOSITIONS", "decompositions_for"]
