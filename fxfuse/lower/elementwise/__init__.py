"""Each elementwise ATen op as an expression, with eager's promotion and rounding."""

# Importing each family of ops fills the table.
from fxfuse.lower.elementwise import (
    activations,  # noqa: F401
    arithmetic,  # noqa: F401
    division,  # noqa: F401
    fills,  # noqa: F401
    functions,  # noqa: F401
    logic,  # noqa: F401
)
from fxfuse.lower.elementwise.table import ELEMENTWISE, Context, Element, Unsupported

__all__ = ["ELEMENTWISE", "Context", "Element", "Unsupported"]
