"""Composite ops as ordinary torch code. Results are converted and reshaped to the op's own afterwards."""

# Importing each family of ops fills the tables.
from fxfuse.frontend.decompositions import losses, norms, others, random, softmax, sorts  # noqa: F401
