"""The expressions inside torch's symbolic numbers."""

from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import is_nested_int as is_nested_int
from torch.utils._sympy.printers import PythonPrinter

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


def expression(number: Any) -> sympy.Expr:
    return number.node.expr if isinstance(number, Symbolic) else number


def python_source(expr: sympy.Expr) -> str:
    """Source that may use `math` and `torch`."""
    return f"({PythonPrinter().doprint(expr)})" if expr.args else PythonPrinter().doprint(expr)
