"""torch's symbolic numbers, read without adding a guard."""

from typing import Any

import sympy
import torch

from fxfuse._compat.symbolic import Symbolic, expression, is_nested_int, python_source
from fxfuse.ir import sizes
from fxfuse.ir.sizes import Size, product, symbol

UNKNOWN_SIZE = 4096  # what a size that depends on data is tuned for: a guess


def to_size(number: int | torch.SymInt) -> Size:
    if isinstance(number, int):
        return number
    if is_nested_int(number):
        return symbol(python_source(expression(number)), UNKNOWN_SIZE, early=False)
    env: Any = number.node.shape_env

    def convert(expr: sympy.Expr) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Add:
            return sum(map(convert, expr.args))
        if expr.is_Mul and all(factor.is_integer for factor in expr.args):
            return product(map(convert, expr.args))
        if expr.is_Pow and expr.exp.is_Integer and expr.exp > 0:
            return product([convert(expr.base)] * int(expr.exp))
        backed = env.backed_var_to_val
        values = {name: backed.get(name, sympy.Integer(UNKNOWN_SIZE)) for name in expr.free_symbols}
        least = env.bound_sympy(expr).lower
        return symbol(
            python_source(expr),
            int(expr.xreplace(values)),
            int(least) if isinstance(least, sympy.Integer) else None,
            early=all(name in backed for name in values),
        )

    return convert(expression(number))


def hint(number: int | torch.SymInt) -> int:
    """The value while tracing, or a guess if it depends on data."""
    return sizes.hint(to_size(number))


def traced_value(number: Any) -> Any:
    """The value of an int, float or bool while tracing, or None if it depends on data."""
    return number if isinstance(number, int) else number.node.hint


def slowest_first(tensor: torch.Tensor) -> list[int]:
    """Its dimensions, in the order of memory."""
    return sorted(range(tensor.ndim), key=lambda dim: -hint(tensor.stride()[dim]))


def is_zero(number: int | torch.SymInt) -> bool:
    return to_size(number) == 0


def stride_hints(tensor: torch.Tensor) -> dict[int, int]:
    """The stride of each dimension that is longer than 1."""
    return {dim: hint(stride) for dim, stride in enumerate(tensor.stride()) if hint(tensor.shape[dim]) != 1}


def is_expanded(tensor: torch.Tensor) -> bool:
    plain = tensor.layout == torch.strided and not tensor.is_nested and 0 in map(to_size, tensor.stride())
    return plain and 0 in stride_hints(tensor).values()


def symbols_in(value: Any) -> set[str]:
    """The names that a number, or a tensor's layout, depends on."""
    numbers = (*value.shape, *value.stride()) if isinstance(value, torch.Tensor) else (value,)
    return {name.name for n in numbers if isinstance(n, Symbolic) for name in expression(n).free_symbols}


def solve(number: Any, source: str, known: set[str]) -> tuple[str, str] | None:
    """If the number has one unknown symbol, which `source` gives away: its name, and source for it."""
    jagged = isinstance(number, torch.SymInt) and is_nested_int(number)  # such a size is no number
    if jagged or not isinstance(number, Symbolic):
        return None
    expr = expression(number)
    unknown = [name for name in expr.free_symbols if name.name not in known]
    if len(unknown) != 1:
        return None
    (name,) = unknown
    if expr == name:
        return name.name, source
    if expr == sympy.Eq(name, 1):  # how a boolean that depends on data is held
        return name.name, f"int({source})"
    if isinstance(number, torch.SymInt):
        rest, term = expr.as_independent(name, as_Add=True)
        if (scale := term / name).is_Integer:
            return name.name, f"({source} - {python_source(rest)}) // {scale}"
    return None
