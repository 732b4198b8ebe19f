"""Expressions as text. A kernel's axes are i0, i1 and so on, and its temporaries are %0, %1 and so on."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import torch

from fxfuse.ir.sizes import Size, hint

if TYPE_CHECKING:
    from fxfuse.ir.buffers import Value
    from fxfuse.ir.expr import Expr

LONGEST = 60  # characters in an expression before it gets a line of its own
LOOSE, SUM, PRODUCT, ATOM = range(4)  # how tightly a text binds
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_INFIX |= {"and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>"}
_SIGNS: dict[Size, str] = {1: "", -1: "-"}
_BINDING = {"add": SUM, "sub": SUM, "affine": SUM, "mul": PRODUCT, "div": PRODUCT}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Names(dict["Value", str]):
    """A different name for each value, as the buffers that fusion adds may share one."""

    def __init__(self) -> None:
        self.taken: Counter[str] = Counter()

    def __missing__(self, value: Value) -> str:
        self.taken[value.name] += 1
        count = self.taken[value.name]
        return self.setdefault(value, value.name if count == 1 else f"{value.name}.{count}")


class Printer:
    """Takes expressions, operands first. One that is long or has several users is defined in `lines`."""

    def __init__(self, exprs: list[Expr], roots: list[Expr], names: Names) -> None:
        users = Counter([*roots, *(arg for x in exprs for arg in x.args)])
        self.names = names
        self.lines: list[str] = []
        self.axes: dict[Expr, str] = {}
        self.texts: dict[Expr, tuple[str, int]] = {}
        for x in (x for x in exprs if x.op != "axis"):
            text = self._spell(x)
            is_plain = all(arg.op == "axis" for arg in x.args)  # a number, or a strided address
            if not is_plain and (users[x] > 1 or (len(text) > LONGEST and x not in roots)):
                self.texts[x] = f"%{len(self.lines)}", ATOM
                self.lines.append(f"%{len(self.lines)} = {text}")
            else:
                is_atom = " " not in text or not (x.op in _INFIX or x.op == "affine")
                self.texts[x] = text, ATOM if is_atom else _BINDING.get(x.op, LOOSE)

    def text(self, x: Expr, binding: int = LOOSE) -> str:
        """In parentheses, unless it binds at least as tightly as `binding`."""
        if x.op == "axis":
            return self.axes.setdefault(x, f"i{len(self.axes)}")
        text, own = self.texts[x]
        return text if own >= binding else f"({text})"

    def _spell(self, x: Expr) -> str:
        if x.op == "affine":
            slowest_first = sorted(zip(x.args, x.attr[1]), key=lambda term: -abs(hint(term[1])))
            terms = [_SIGNS.get(stride, f"{stride}*") + self.text(term) for term, stride in slowest_first]
            terms += [str(x.attr[0])] if x.attr[0] != 0 or not terms else []
            return " + ".join(terms).replace("+ -", "- ")
        if x.op in _INFIX and len(x.args) == 2:  # the verifier prints malformed ones too
            binding = _BINDING.get(x.op, LOOSE)
            left, right = self.text(x.args[0], max(binding, SUM)), self.text(x.args[1], binding + 1)
            return f"{left} {_INFIX[x.op]} {right}"
        args = [self.text(arg) for arg in x.args]
        match x.op:
            case "const":
                return str(np.float32(x.attr) if x.dtype == torch.float32 else x.attr)
            case "host":
                return f"host({x.attr})"
            case "load":
                return f"{self.names[x.attr]}[{args[0]}]"
            case "cast":
                return f"{dtype_name(x.dtype)}({args[0]})"
            case "bitcast":
                return f"bitcast({args[0]}, {dtype_name(x.dtype)})"
            case "reduce":
                over = ", ".join(sorted(map(self.text, sorted(x.attr[1], key=lambda each: each.serial))))
                return f"{x.attr[0]}({args[0]} over {over}{'' if args[1] == 'True' else f' if {args[1]}'})"
            case "within":
                return f"within({args[0]}, {x.attr[0]} if {args[1]})"
            case "quot" | "rem":
                return f"{x.op}({args[0]}, {x.attr[-1]})"
        return f"{x.op}({', '.join(args if x.attr is None else [*args, repr(x.attr)])})"
