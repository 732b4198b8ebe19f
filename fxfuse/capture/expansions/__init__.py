"""Composite ops as ordinary torch code. Results are converted and reshaped to the op's own afterwards."""

from fxfuse.capture.expansions import losses, norms, others, random, softmax  # noqa: F401  They fill the tables.
from fxfuse.capture.expansions.table import EXPANSIONS, RANDOM_EXPANSIONS, expansion_of

__all__ = ["EXPANSIONS", "RANDOM_EXPANSIONS", "expansion_of"]
