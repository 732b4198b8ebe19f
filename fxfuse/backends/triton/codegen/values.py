"""Triton text for types, constants and operands."""

import math
import re

import torch

from fxfuse.ir.dtypes import FLOAT8
from fxfuse.ir.expr import const

TYPES = {
    torch.bool: ("int1", "i1"),
    torch.uint8: ("uint8", "u8"),
    torch.int8: ("int8", "i8"),
    torch.int16: ("int16", "i16"),
    torch.int32: ("int32", "i32"),
    torch.int64: ("int64", "i64"),
    torch.float16: ("float16", "fp16"),
    torch.bfloat16: ("bfloat16", "bf16"),
    torch.float32: ("float32", "fp32"),
    torch.float64: ("float64", "fp64"),
}
TYPES |= dict.fromkeys(FLOAT8, TYPES[torch.uint8])  # for pointers


def type_text(dtype: torch.dtype) -> str:
    return f"tl.{TYPES[dtype][0]}"


def literal(value: float, dtype: torch.dtype) -> str | None:
    """The constant as a bare number, where Triton would give it this very type and value."""
    if dtype == torch.int32:
        return str(value)
    normal = abs(value) >= torch.finfo(torch.float32).tiny or repr(value) == "0.0"
    return _number(value, dtype) if dtype == torch.float32 and (normal or value != value) else None


def constant(value: float, dtype: torch.dtype, shape: str = "[]") -> str:
    if dtype == torch.bfloat16:  # Triton would keep only six decimals of it
        return f"{constant(value, torch.float32, shape)}.to(tl.bfloat16)"
    if repr(value) == "-0.0":  # Triton takes it for zero
        return f"({constant(0.0, dtype, shape)} * -1.0)"
    return f"tl.full({shape}, {_number(value, dtype)}, {type_text(dtype)})"


def _number(value: float, dtype: torch.dtype) -> str:
    if not dtype.is_floating_point:
        return str(int(value))
    if not math.isfinite(value):
        return f'float("{value}")'
    if dtype == torch.float32:  # the shortest digits that give the same float32, if within its range
        info = torch.finfo(dtype)
        for digits in range(1, 10):
            short = float(f"{value:.{digits}g}")
            if info.tiny <= abs(short) <= info.max and const(short, dtype).attr == value:
                return repr(short)
    return repr(value)


def atom(text: str) -> str:
    """In parentheses, unless it binds as tightly as a name."""
    depth = 0
    for letter in text:
        depth += (letter in "([") - (letter in ")]")
        if letter == " " and depth == 0:
            return f"({text})"
    return f"({text})" if text[0] in "-~" else text


def fill_in(template: str, operands: list[str]) -> str:
    def operand(found: re.Match[str]) -> str:
        before, after = template[: found.start()], template[found.end() :]
        alone = before.endswith(("(", ", ")) and after.startswith((",", ")"))
        return operands[int(found[1])] if alone else atom(operands[int(found[1])])

    return re.sub(r"\{(\d)\}", operand, template)
