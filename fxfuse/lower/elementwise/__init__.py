"""Each elementwise ATen op as an expression, with eager's promotion and rounding."""

from fxfuse.lower.elementwise.table import ELEMENTWISE, Context, Element, Unsupported

__all__ = ["ELEMENTWISE", "Context", "Element", "Unsupported"]
