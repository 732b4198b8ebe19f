"""Writes the text of one LLVM function: values, vectors and structured control flow."""

from __future__ import annotations

import contextlib
import itertools
import operator
import struct
from collections import ChainMap
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

SCALAR = 0  # the lanes of a value that is no vector
PART_BYTES = 16  # Fact: within so many, any CPU interleaves two registers in one instruction
FLOAT_TYPES = {"half": "f16", "float": "f32", "double": "f64"}  # and their names in an intrinsic's
# LLVM keeps an array in registers only if its indices are plain numbers.
_FOLDED = {"add": operator.add, "mul": operator.mul}


class Val(NamedTuple):
    """It prints with its type, as most operands do."""

    text: str
    element: str  # such as "float", "i32" or "ptr"
    lanes: int = SCALAR

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.text}"


Operand = Val | int | float


def type_of(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def constant(number: float, element: str = "i64", lanes: int = SCALAR) -> Val:
    text = f"0x{struct.pack('>d', number).hex().upper()}" if element in FLOAT_TYPES else str(int(number))
    return Val(f"splat ({element} {text})" if lanes else text, element, lanes)


def integers(numbers: Iterable[int], element: str = "i32") -> Val:
    items = [f"{element} {number}" for number in numbers]
    return Val(f"<{', '.join(items)}>", element, len(items))


class Builder:
    """Variables are stack slots, which LLVM moves to registers."""

    def __init__(self, declarations: dict[str, None]) -> None:
        self.declarations = declarations  # of the module
        self.entry: list[str] = []  # the lines that come before any loop
        self.lines: list[str] = []
        self.known: ChainMap[Hashable, Val] = ChainMap()  # the values that are in scope
        self.numbers = itertools.count()

    def text(self, signature: str, result: str = "void") -> str:
        lines = [*self.entry, *self.lines, f"ret {result}"]
        body = "".join(f"{line}\n" if line.endswith(":") else f"  {line}\n" for line in lines)
        return f"define {signature} #0 {{\n{body}}}\n"

    def effect(self, instruction: str, element: str, lanes: int = SCALAR) -> Val:
        """The result of an instruction that must run here, such as a load."""
        name = f"%t{next(self.numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return Val(name, element, lanes)

    def emit(self, instruction: str, element: str, lanes: int = SCALAR) -> Val:
        if instruction not in self.known:
            self.known[instruction] = self.effect(instruction, element, lanes)
        return self.known[instruction]

    # Arithmetic. Numbers take the type of the other operands, and scalars are broadcast.

    def alike(self, *operands: Operand, lanes: int = SCALAR) -> list[Val]:
        values = [each for each in operands if isinstance(each, Val)]
        lanes = max(lanes, *(each.lanes for each in values))
        element = values[0].element
        return [self.splat(x, lanes) if isinstance(x, Val) else constant(x, element, lanes) for x in operands]

    def binary(self, op: str, left: Operand, right: Operand) -> Val:
        """`op` may be a comparison, such as "icmp slt"."""
        a, b = self.alike(left, right)
        if op in _FOLDED and a.element == "i64" and a.text.isdigit() and b.text.isdigit():
            return constant(_FOLDED[op](int(a.text), int(b.text)))
        if (op, b.text) in (("add", "0"), ("mul", "1")):
            return a
        if (op, a.text) in (("add", "0"), ("mul", "1")):
            return b
        return self.emit(f"{op} {a}, {b.text}", "i1" if "cmp" in op else a.element, a.lanes)

    def select(self, condition: Val, if_true: Operand, if_false: Operand) -> Val:
        a, b = self.alike(if_true, if_false, lanes=condition.lanes)
        return self.emit(f"select {condition}, {a}, {b}", a.element, a.lanes)

    def convert(self, op: str, x: Val, element: str) -> Val:
        is_needless = x.element == element
        return x if is_needless else self.emit(f"{op} {x} to {type_of(element, x.lanes)}", element, x.lanes)

    def resize(self, x: Val, element: str, signed: bool = True) -> Val:
        """An integer, in another width."""
        narrows = int(element[1:]) < int(x.element[1:])
        return self.convert("trunc" if narrows else "sext" if signed else "zext", x, element)

    def call(
        self, name: str, arguments: Sequence[Val], element: str = "void", lanes: int = SCALAR, flags: str = ""
    ) -> Val:
        result = type_of(element, lanes)
        self.declarations[f"declare {result} @{name}({', '.join(each.type for each in arguments)})"] = None
        text = f"{f'call {flags}'.strip()} {result} @{name}({', '.join(map(str, arguments))})"
        if element != "void":
            return self.effect(text, element, lanes)
        self.lines.append(text)
        return Val("", element)

    def intrinsic(self, name: str, *operands: Operand) -> Val:
        """One whose operands and result have a single type."""
        values = self.alike(*operands)
        return self.call(f"llvm.{name}.{suffix(values[0])}", values, values[0].element, values[0].lanes)

    # Lanes

    def splat(self, x: Val, lanes: int) -> Val:
        if x.lanes or not lanes:
            return x
        if not x.text.startswith(("%", "@")):
            return Val(f"splat ({x})", x.element, lanes)
        alone = self.emit(f"insertelement <1 x {x.element}> poison, {x}, i32 0", x.element, 1)
        return self.shuffle(alone, alone, [0] * lanes)

    def shuffle(self, a: Val, b: Val, positions: Iterable[int]) -> Val:
        """The lanes of `b` are numbered after those of `a`."""
        chosen = integers(positions)
        return self.emit(f"shufflevector {a}, {b}, {chosen}", a.element, chosen.lanes)

    def take(self, x: Val, start: int, lanes: int) -> Val:
        """Lanes past its end are zero."""
        if (start, lanes) == (0, x.lanes):
            return x
        zeros = Val("zeroinitializer", x.element, x.lanes)
        return self.shuffle(x, zeros, (min(start + lane, x.lanes) for lane in range(lanes)))

    def join(self, parts: Sequence[Val]) -> Val:
        """Vectors of one length, end to end."""
        if len(parts) == 1:
            return parts[0]
        low, high = self.join(parts[: (len(parts) + 1) // 2]), self.join(parts[(len(parts) + 1) // 2 :])
        return self.shuffle(low, self.take(high, 0, low.lanes), range(low.lanes + high.lanes))

    def transposed(self, rows: Sequence[Val], itemsize: int) -> Sequence[Val]:
        """Of a square. The cheapest shuffles stay within each part of a register, or move whole parts."""
        part = min(PART_BYTES // itemsize, len(rows))
        bands = [self._each_part_transposed(rows[top : top + part]) for top in range(0, len(rows), part)]
        groups = [self._parts_transposed(same_row_of_each) for same_row_of_each in zip(*bands)]
        return [row for band in zip(*groups) for row in band]

    def _each_part_transposed(self, rows: Sequence[Val]) -> Sequence[Val]:
        """Each round interleaves the top half of the rows with the bottom half."""
        part, half, side = len(rows), len(rows) // 2, rows[0].lanes
        low = [lane + offset for lane in range(side) if lane % part < half for offset in (0, side)]
        high = [lane + half for lane in low]
        for _ in range(part.bit_length() - 1):
            rows = [self.shuffle(*pair, lanes) for pair in zip(rows, rows[half:]) for lanes in (low, high)]
        return rows

    def _parts_transposed(self, rows: Sequence[Val]) -> Sequence[Val]:
        """Each round takes the even parts of each two rows, and then the odd ones."""
        side = rows[0].lanes
        part = side // len(rows)
        even = [lane for lane in range(2 * side) if lane // part % 2 == 0]
        odd = [lane + part for lane in even]
        for _ in range(len(rows).bit_length() - 1):
            pairs = list(zip(rows[::2], rows[1::2]))
            rows = [self.shuffle(*pair, lanes) for lanes in (even, odd) for pair in pairs]
        return rows

    def lane(self, x: Val, position: int) -> Val:
        return self.emit(f"extractelement {x}, i32 {position}", x.element)

    def opaque(self, x: Val) -> Val:
        """The same i64, of which LLVM knows nothing.

        A mask must never be a constant: LLVM 22 turns some such loads into plain ones, which can fault.
        """
        if (line := '%zero = call i64 asm "", "=r,0"(i64 0)') not in self.entry:
            self.entry.append(line)
        return self.binary("add", x, Val("%zero", "i64"))

    def bits(self, mask: Val) -> Val:
        """As one integer, with the first lane lowest."""
        return self.emit(f"bitcast {mask} to i{mask.lanes}", f"i{mask.lanes}")

    def any(self, mask: Val) -> Val:
        return self.binary("icmp ne", self.bits(mask), 0) if mask.lanes else mask

    # Memory

    def allocate(self, type_text: str, alignment: int = 64) -> Val:
        name = f"%slot{next(self.numbers)}"
        self.entry.append(f"{name} = alloca {type_text}, align {alignment}")
        return Val(name, "ptr")

    def variable(self, first: Val) -> Val:
        slot = self.allocate(first.type, alignment=8)
        self.store(first, slot)
        return slot

    def offset(self, pointer: Val, element: str, index: Val | int) -> Val:
        at = index if isinstance(index, Val) else constant(index)
        return (
            pointer
            if at.text == "0"
            else self.emit(f"getelementptr {element}, {pointer}, {at}", "ptr", at.lanes)
        )

    def load(self, pointer: Val, element: str, lanes: int = SCALAR) -> Val:
        return self.effect(f"load {type_of(element, lanes)}, {pointer}, align 1", element, lanes)

    def store(self, value: Val, pointer: Val) -> None:
        self.lines.append(f"store {value}, {pointer}, align 1")

    # Control flow. What is computed in a block is forgotten after it.

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    @contextlib.contextmanager
    def when(self, condition: Val, rarely: bool = False) -> Iterator[None]:
        number = next(self.numbers)
        weights = ', !prof !{!"branch_weights", i32 1, i32 1000}' * rarely
        self.lines += [
            f"br {condition}, label %then{number}, label %after{number}{weights}",
            f"then{number}:",
        ]
        with self.scope():
            yield
        self.lines += [f"br label %after{number}", f"after{number}:"]

    @contextlib.contextmanager
    def while_below(self, counter: Val, stop: Val) -> Iterator[Val]:
        """Yields the variable's value. The body must advance it."""
        label = f"loop{next(self.numbers)}"
        with self.when(self.binary("icmp slt", self.load(counter, "i64"), stop)):
            self.lines += [f"br label %{label}", f"{label}:"]
            yield self.load(counter, "i64")
            again = self.binary("icmp slt", self.load(counter, "i64"), stop)
            self.lines += [f"br {again}, label %{label}, label %{label}_done", f"{label}_done:"]

    @contextlib.contextmanager
    def loop(self, start: Val, stop: Val, step: int = 1) -> Iterator[Val]:
        if start.text == "0" and stop.text == str(step):  # one step, whose index is then a plain number
            with self.scope():
                yield start
            return
        counter = self.variable(start)
        with self.while_below(counter, stop) as index:
            yield index
            self.store(self.binary("add nsw", index, step), counter)


def suffix(x: Val) -> str:
    """The type, as the name of an intrinsic spells it."""
    element = "p0" if x.element == "ptr" else FLOAT_TYPES.get(x.element, x.element)
    return f"v{x.lanes}{element}" if x.lanes else element
