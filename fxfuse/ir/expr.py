"""Scalar expressions: what a kernel computes for one element.

Equal expressions are one object, so common subexpressions and repeated loads merge by themselves.
Nothing is promoted implicitly: operands have one dtype, and every rounding is a `cast`.

| op         | args          | attr           | value                                            |
|------------|---------------|----------------|--------------------------------------------------|
| const      |               | number         |                                                  |
| host       |               | Python source  | a number that the host computes for each call    |
| load       | address       | Buffer         |                                                  |
| cast       | x             | EXACT or None  | x converted                                      |
| bitcast    | x             |                | x's bits                                         |
| reduce     | x, counted    | (kind, axes)   | x combined over the axes, where `counted` holds  |
| a primitive| operands      |                | see primitives.py                                |

A reduction of a kind in SCANS has one axis, and keeps it: it combines x up to each position.
The ops that make addresses are in index.py.
"""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from fxfuse.ir.dtypes import HALVES
from fxfuse.ir.primitives import PRIMITIVES
from fxfuse.ir.printer import Names, Printer

INDEX = torch.uint32  # stands for a kernel's signed index type; no fused tensor has this dtype
EXACT = "exact"  # marks a cast that narrows a value which is known to fit
SCANS = {"cumsum": "sum", "cumprod": "prod", "logcumsumexp": "logsumexp"}  # and how each one combines

Number = bool | int | float
_NOTHING: frozenset[Expr] = frozenset()
_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_interning = threading.Lock()
_serials = itertools.count()


class Expr:
    """Immutable. `==` is identity: compare values with `.eq` and `.ne`."""

    __slots__ = ("__weakref__", "args", "attr", "axes", "dtype", "loads", "op", "reductions", "serial")
    op: str
    args: tuple[Expr, ...]
    dtype: torch.dtype
    attr: Any
    serial: int  # orders expressions reproducibly
    axes: frozenset[Expr]  # those that the value varies along
    loads: frozenset[Expr]
    reductions: frozenset[Expr]

    def __new__(cls, op: str, args: tuple[Expr, ...], dtype: torch.dtype, attr: Any = None) -> Expr:
        key = (op, args, dtype, repr(attr) if op == "const" else attr)  # 0.0 == -0.0, and nan != nan
        with _interning:
            if (self := _interned.get(key)) is not None:
                return self
            self = object.__new__(cls)
            self.op, self.args, self.dtype, self.attr, self.serial = op, args, dtype, attr, next(_serials)
            axes = loads = reductions = _NOTHING
            for arg in args:
                axes, loads = _union(axes, arg.axes), _union(loads, arg.loads)
                reductions = _union(reductions, arg.reductions)
            if op == "axis":
                axes = frozenset([self])
            elif op == "load":
                loads = loads | {self}
            elif op == "reduce":
                axes, reductions = axes | attr[1] if attr[0] in SCANS else axes - attr[1], reductions | {self}
            self.axes, self.loads, self.reductions = axes, loads, reductions
            _interned[key] = self
            return self

    def __repr__(self) -> str:
        printer = Printer(walk([self]), [self], Names())
        return "; ".join([*printer.lines, printer.text(self)])

    # fmt: off
    def __add__(self, other: Operand) -> Expr: return apply("add", self, other)
    def __radd__(self, other: Operand) -> Expr: return apply("add", other, self)
    def __sub__(self, other: Operand) -> Expr: return apply("sub", self, other)
    def __rsub__(self, other: Operand) -> Expr: return apply("sub", other, self)
    def __mul__(self, other: Operand) -> Expr: return apply("mul", self, other)
    def __rmul__(self, other: Operand) -> Expr: return apply("mul", other, self)
    def __truediv__(self, other: Operand) -> Expr: return apply("div", self, other)
    def __rtruediv__(self, other: Operand) -> Expr: return apply("div", other, self)
    def __and__(self, other: Operand) -> Expr: return apply("and", self, other)
    def __or__(self, other: Operand) -> Expr: return apply("or", self, other)
    def __xor__(self, other: Operand) -> Expr: return apply("xor", self, other)
    def __lshift__(self, other: Operand) -> Expr: return apply("shl", self, other)
    def __rshift__(self, other: Operand) -> Expr: return apply("shr", self, other)
    def __lt__(self, other: Operand) -> Expr: return apply("lt", self, other)
    def __le__(self, other: Operand) -> Expr: return apply("le", self, other)
    def __gt__(self, other: Operand) -> Expr: return apply("lt", other, self)
    def __ge__(self, other: Operand) -> Expr: return apply("le", other, self)
    def eq(self, other: Operand) -> Expr: return apply("eq", self, other)
    def ne(self, other: Operand) -> Expr: return apply("ne", self, other)
    def __neg__(self) -> Expr: return apply("neg", self)
    def __invert__(self) -> Expr: return apply("not", self)
    def to(self, dtype: torch.dtype) -> Expr: return cast(self, dtype)
    # fmt: on


Operand = Expr | Number


def _union(a: frozenset[Expr], b: frozenset[Expr]) -> frozenset[Expr]:
    """Shares a set where it can, as a long chain would otherwise hold a copy in each link."""
    return a if b <= a else b if a <= b else a | b


def const(value: Number, dtype: torch.dtype) -> Expr:
    """The value after conversion: rounded, truncated or wrapped."""
    if dtype == torch.bool:
        value = bool(value)
    elif dtype.is_floating_point:
        value = _round(float(value), dtype)
    else:
        low, span = torch.iinfo(dtype).min, 1 << 8 * dtype.itemsize
        value = (int(value) - low) % span + low
    return Expr("const", (), dtype, value)


def _round(value: float, dtype: torch.dtype) -> float:
    if dtype == torch.float64 or value != value:
        return value
    with np.errstate(over="ignore"):
        single = np.float32(value)
        if dtype != torch.bfloat16:
            return float(single if dtype == torch.float32 else np.float16(single))
    bits = int(single.view(np.uint32))
    return float(np.uint32((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32))


TRUE = Expr("const", (), torch.bool, True)


def host(source: str, dtype: torch.dtype) -> Expr:
    return Expr("host", (), dtype, source)


def apply(name: str, *operands: Operand) -> Expr:
    """A primitive. Python numbers take the dtype of the other operands."""
    first = int(name == "where")
    dtype = next(x.dtype for x in operands[first:] if isinstance(x, Expr))
    args = tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)
    if any(arg.dtype != dtype for arg in args[first:]):
        raise TypeError(f"{name} of {', '.join(str(arg.dtype) for arg in args)}")
    if name == "where" and args[0].op == "const":
        return args[1] if args[0].attr else args[2]
    if name == "and" and TRUE in args:
        return args[args[0] is TRUE]
    return Expr(name, args, PRIMITIVES[name].result or dtype)


def where(condition: Expr, a: Operand, b: Operand) -> Expr:
    return apply("where", condition, a, b)


def is_lossless(source: torch.dtype, to: torch.dtype) -> bool:
    """Whether every value of one dtype survives conversion to the other."""
    if source == torch.bool or source == to:
        return True
    if INDEX in (source, to) or to == torch.bool or to.itemsize <= source.itemsize:
        return False
    return to.is_floating_point or not source.is_floating_point


def cast(x: Expr, dtype: torch.dtype) -> Expr:
    """Converts as `Tensor.to` does."""
    if x.dtype == dtype:
        return x
    if x.op == "const" and (dtype.is_floating_point or abs(x.attr) < 2**31):
        exact = isinstance(x.attr, float) or abs(x.attr) <= 2**53  # else it would round twice
        if exact:
            return const(x.attr, dtype)
    if x.op == "cast" and x.args[0].dtype == dtype and (x.attr == EXACT or is_lossless(dtype, x.dtype)):
        return x.args[0]
    if x.op == "cast" and x.args[0].dtype == INDEX and x.dtype == torch.int64 and dtype == torch.int32:
        x = x.args[0]
    if x.dtype == INDEX and dtype not in (torch.int32, torch.int64, torch.float32):
        return cast(cast(x, torch.int64), dtype)
    if (x.dtype in HALVES or dtype in HALVES) and torch.float32 not in (x.dtype, dtype):
        single = cast(x, torch.float32)  # as c10::Half and c10::BFloat16 do
        return (
            exactly(single, dtype) if dtype in HALVES and is_lossless(x.dtype, dtype) else cast(single, dtype)
        )
    if dtype == torch.bool:
        return x.ne(0)
    if x.dtype.is_floating_point and dtype in (torch.uint8, torch.int8, torch.int16):
        # C++ converts to a wide integer and wraps; the GPU's narrow conversions would saturate.
        return cast(cast(x, torch.int64 if dtype == torch.uint8 else torch.int32), dtype)
    if dtype in HALVES and x.op == "neg" and (operand := _narrowed(x.args[0], dtype)):
        return operand * -1
    if dtype in HALVES and x.op in ("add", "sub", "mul"):
        # Float32 has over twice their precision, so rounding through it changes no bit. The native
        # instruction takes two elements at once, and needs no conversions.
        narrow = [_narrowed(arg, dtype) for arg in x.args]
        if None not in narrow:
            return apply(x.op, *filter(None, narrow))
    return Expr("cast", (x,), dtype)


def exactly(x: Expr, dtype: torch.dtype) -> Expr:
    """Narrows a float32 that is known to fit, so that to widen it again takes no instruction."""
    narrow = cast(x, dtype)
    return Expr("cast", (x,), dtype, EXACT) if narrow.op == "cast" and narrow.args[0] is x else narrow


def _narrowed(x: Expr, dtype: torch.dtype) -> Expr | None:
    if x.op == "cast" and x.args[0].dtype == dtype:
        return x.args[0]
    return const(x.attr, dtype) if x.op == "const" and _round(x.attr, dtype) == x.attr else None


def bitcast(x: Expr, dtype: torch.dtype) -> Expr:
    if x.op == "bitcast":
        x = x.args[0]
    return x if x.dtype == dtype else Expr("bitcast", (x,), dtype)


def reduce(kind: str, x: Expr, axes: Iterable[Expr], counted: Expr = TRUE) -> Expr:
    """The sum, prod, max or min of x over the axes. NaN wins in max and min."""
    over = frozenset(axes)
    return Expr("reduce", (x, counted), x.dtype, (kind, over)) if over else x


def is_scan(x: Expr) -> bool:
    return x.op == "reduce" and x.attr[0] in SCANS


def walk(roots: Iterable[Expr], skip: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Each expression once, operands first. Uses no recursion, as chains can be long."""
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack: list[tuple[Any, Iterator[Expr]]] = [(None, iter(roots))]  # users, and their unvisited operands
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                if skip is None or not skip(node):
                    stack.append((node, iter(node.args)))
                    break
        else:
            order.append(stack.pop()[0])
    return order[:-1]


def in_order(exprs: Iterable[Expr]) -> list[Expr]:
    return sorted(exprs, key=lambda x: x.serial)
