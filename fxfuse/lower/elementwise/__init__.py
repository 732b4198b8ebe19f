"""Each elementwise ATen op as an expression, with eager's promotion and rounding."""

# Importing each family of ops fills the table.
from fxfuse.lower.elementwise import activations, arithmetic, division, fills, functions, logic  # noqa: F401
from fxfuse.lower.elementwise.table import ELEMENTWISE, Context, Element, Unsupported

__all__ = ["ELEMENTWISE", "Context", "Element", "Unsupported"]
