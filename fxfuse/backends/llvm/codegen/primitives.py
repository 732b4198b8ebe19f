"""Each scalar primitive and conversion as instructions.

In registers a bfloat16 is a float32 whose low bits are zero, and a float16 is its 16 bits.
"""

import functools
import math
from collections.abc import Sequence

import torch

from fxfuse.backends.llvm import library
from fxfuse.backends.llvm.codegen.builder import Builder, Val, constant, suffix
from fxfuse.backends.llvm.cpu import AVX512, InstructionSet
from fxfuse.ir.dtypes import HALVES
from fxfuse.ir.reductions import identity

_REGISTERS = {torch.bool: "i1", torch.bfloat16: "float", torch.float32: "float", torch.float64: "double"}
_UNSIGNED = (torch.bool, torch.uint8)
_FLOAT_INSTRUCTIONS = {
    **{"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"},
    **{"eq": "fcmp oeq", "ne": "fcmp une", "lt": "fcmp olt", "le": "fcmp ole"},
}
_FLOAT_INTRINSICS = {
    **{"abs": "fabs", "fmax": "maximumnum", "fmin": "minimumnum", "rint": "rint"},
    **{name: name for name in ("fma", "sqrt", "maximum", "minimum", "floor", "ceil", "trunc", "copysign")},
}
# In these, {s} is for the letter that says whether the operands are signed.
_INTEGER_INSTRUCTIONS = {
    **{name: name for name in ("add", "sub", "mul", "and", "or", "xor")},
    **{"eq": "icmp eq", "ne": "icmp ne", "lt": "icmp {s}lt", "le": "icmp {s}le"},
}
_INTEGER_INTRINSICS = {"maximum": "{s}max", "minimum": "{s}min"}
_ACROSS_LANES = {
    True: {"sum": "fadd", "prod": "fmul", "max": "fmax", "min": "fmin"},
    False: {"sum": "add", "prod": "mul", "max": "smax", "min": "smin"},
}


def register_type(dtype: torch.dtype) -> str:
    return _REGISTERS.get(dtype) or f"i{dtype.itemsize * 8}"


def memory_type(dtype: torch.dtype) -> str:
    return f"i{dtype.itemsize * 8}" if dtype in (torch.bool, torch.bfloat16) else register_type(dtype)


def literal(number: float, dtype: torch.dtype) -> Val:
    if dtype == torch.float16:
        number = torch.tensor(number, dtype=dtype, device="cpu").view(torch.int16).item()
    return constant(number, register_type(dtype))


class Arithmetic:
    def __init__(self, b: Builder, instructions: InstructionSet) -> None:
        self.b, self.instructions = b, instructions

    def apply(self, op: str, dtype: torch.dtype, operands: Sequence[Val]) -> Val:
        """`dtype` is that of the operands."""
        if op == "where":
            return self.b.select(*operands)
        if dtype in HALVES:
            wide = [self.cast(each, dtype, torch.float32) for each in operands]
            return self.cast(self.apply(op, torch.float32, wide), torch.float32, dtype)
        if dtype.is_floating_point:
            return self.on_floats(op, operands)
        return self.on_integers(op, dtype not in _UNSIGNED, self.b.alike(*operands))

    def on_floats(self, op: str, operands: Sequence[Val]) -> Val:
        b, x = self.b, operands[0]
        if op == "fma" and not self.instructions.has_fma:  # then eager rounds twice too
            return b.binary("fadd", b.binary("fmul", x, operands[1]), operands[2])
        if op == "neg":
            return b.emit(f"fneg {x}", x.element, x.lanes)
        if op in _FLOAT_INSTRUCTIONS:
            return b.binary(_FLOAT_INSTRUCTIONS[op], *operands)
        if op in _FLOAT_INTRINSICS:
            return b.intrinsic(_FLOAT_INTRINSICS[op], *operands)
        values = b.alike(*operands)
        name, lanes = library.function(op, x.element == "float", self.instructions, bool(values[0].lanes))
        return self.in_registers(name, lanes, values)

    def in_registers(self, function: str, lanes: int, values: Sequence[Val], *more: Val) -> Val:
        """Call a function that takes so many lanes at a time, or with 0, scalars."""
        b, first = self.b, values[0]
        call = lambda *arguments: b.call(function, [*arguments, *more], first.element, lanes)
        if not first.lanes:
            return call(*values)
        if lanes:
            parts = [
                call(*(b.take(each, at, lanes) for each in values)) for at in range(0, first.lanes, lanes)
            ]
            return b.take(b.join(parts), 0, first.lanes)
        slots = [b.variable(each) for each in values]
        with b.loop(constant(0), constant(first.lanes)) as lane:
            places = [b.offset(slot, first.element, lane) for slot in slots]
            b.store(call(*(b.load(place, first.element) for place in places)), places[0])
        return b.load(slots[0], first.element, first.lanes)

    def scaled(self, x: Val, n: Val) -> Val:
        """x * 2**n, by AVX-512's own instruction."""
        x, n = self.b.alike(x, n)
        every_lane, current_rounding = constant(-1, "i16"), constant(4, "i32")
        rest = Val("zeroinitializer", "float", 16), every_lane, current_rounding
        return self.in_registers("llvm.x86.avx512.mask.scalef.ps.512", 16, [x, n], *rest)

    def on_integers(self, op: str, signed: bool, values: Sequence[Val]) -> Val:
        b, x, s = self.b, values[0], "s" if signed else "u"
        if op in _INTEGER_INSTRUCTIONS:
            return b.binary(_INTEGER_INSTRUCTIONS[op].format(s=s), *values)
        if op in _INTEGER_INTRINSICS:
            return b.intrinsic(_INTEGER_INTRINSICS[op].format(s=s), *values)
        if op in ("shl", "shr"):  # in a lane whose result is discarded, the count may be anything
            count = b.binary("and", values[1], int(x.element[1:]) - 1)
            return b.binary("shl" if op == "shl" else "ashr" if signed else "lshr", x, count)
        if op in ("quotient", "fmod"):
            return self.divide(op == "quotient", signed, *values)
        if op == "not":
            return b.binary("xor", x, -1)
        negated = b.binary("sub", 0, x)
        return negated if op == "neg" else b.intrinsic("smax", x, negated) if signed else x

    def divide(self, wants_quotient: bool, signed: bool, x: Val, divisor: Val) -> Val:
        """The instruction traps on a divisor of 0, and on -1 with the lowest dividend, so it gets neither."""
        b = self.b
        negates = b.binary("icmp eq", divisor, -1 if signed else 0)
        safe = b.select(b.binary("or", negates, b.binary("icmp eq", divisor, 0)), 1, divisor)
        result = b.binary(("s" if signed else "u") + ("div" if wants_quotient else "rem"), x, safe)
        return b.select(negates, b.binary("sub", 0, x), result) if wants_quotient else result

    def across_lanes(self, kind: str, dtype: torch.dtype, x: Val) -> Val:
        b, name = self.b, f"llvm.vector.reduce.{_ACROSS_LANES[dtype.is_floating_point][kind]}.{suffix(x)}"
        if not dtype.is_floating_point:
            return b.call(name, [x], x.element)
        if kind in ("sum", "prod"):
            return b.call(name, [literal(identity(kind, dtype).attr, dtype), x], x.element, flags="reassoc")
        extreme = b.call(name, [x], x.element, flags="nnan nsz")
        return b.select(b.any(b.binary("fcmp uno", x, x)), math.nan, extreme)

    # Conversions

    def cast(self, x: Val, source: torch.dtype, dtype: torch.dtype) -> Val:
        b, element = self.b, register_type(dtype)
        if torch.float16 in (source, dtype):
            return self.to_float16(x) if dtype == torch.float16 else self.from_float16(x)
        if dtype == torch.bfloat16:
            return self.to_bfloat16(x)
        if source.is_floating_point and dtype.is_floating_point:
            return b.convert("fpext" if element == "double" else "fptrunc", x, element)
        if source.is_floating_point:
            return self.truncated(x, dtype)
        if dtype.is_floating_point:
            return b.convert("uitofp" if source in _UNSIGNED else "sitofp", x, element)
        return b.resize(x, element, source not in _UNSIGNED)

    def truncated(self, x: Val, dtype: torch.dtype) -> Val:
        """Out of range, LLVM's result is undefined. Eager's is whatever the machine's instruction gives."""
        b, element, lowest = self.b, register_type(dtype), torch.iinfo(dtype).min
        if self.instructions.triple == "aarch64":
            name = f"llvm.fptosi.sat.{suffix(x._replace(element=element))}.{suffix(x)}"
            return b.call(name, [x], element, x.lanes)
        fits = b.binary("fcmp olt", b.intrinsic("fabs", x), -float(lowest))
        return b.select(fits, b.convert("fptosi", x, element), lowest)

    def to_bfloat16(self, x: Val, any_nan: bool = True) -> Val:
        """Rounding would turn some NaNs into numbers, unless their low bits are zero."""
        b, op = self.b, self.b.binary
        bits = b.convert("bitcast", x, "i32")
        rounded = op("add", op("add", bits, 0x7FFF), op("and", op("lshr", bits, 16), 1))
        rounded = b.select(op("fcmp uno", x, x), -1, rounded) if any_nan else rounded
        return b.convert("bitcast", op("and", rounded, -0x10000), "float")

    def to_float16(self, x: Val) -> Val:
        b, op = self.b, self.b.binary
        if self.instructions.converts_float16:
            # The fence keeps LLVM from rounding a float64 straight to float16, or from computing in it.
            return b.convert(
                "bitcast", b.convert("fptrunc", b.intrinsic("arithmetic.fence", x), "half"), "i16"
            )
        # Adding a power of two that is 2**13 times the value's own rounds off all but float16's bits.
        size = b.intrinsic("minnum", b.intrinsic("fabs", x), 2.0**16)
        exponent = b.intrinsic("smax", op("and", b.convert("bitcast", size, "i32"), 0x7F800000), 113 << 23)
        rounder = b.convert("bitcast", op("add", exponent, 13 << 23), "float")
        rounded = op("fsub", op("fadd", size, rounder), rounder)
        bits = op("lshr", b.convert("bitcast", op("fmul", rounded, 2.0**-112), "i32"), 13)
        sign = op("and", op("lshr", b.convert("bitcast", x, "i32"), 16), 0x8000)
        return b.resize(op("or", b.select(op("fcmp uno", x, x), 0x7E00, bits), sign), "i16")

    def from_float16(self, x: Val) -> Val:
        b, op = self.b, self.b.binary
        if self.instructions.converts_float16:
            return b.convert("fpext", b.convert("bitcast", x, "half"), "float")
        moved = op("and", op("shl", b.resize(x, "i32"), 13), 0x8FFFE000 - 2**32)  # the sign stays on top
        finite = op("fmul", b.convert("bitcast", moved, "float"), 2.0**112)
        special = b.convert("bitcast", op("or", moved, 0x7F800000), "float")
        return b.select(op("icmp eq", op("and", x, 0x7C00), 0x7C00), special, finite)

    def to_memory(self, x: Val, dtype: torch.dtype) -> Val:
        if dtype == torch.bfloat16 and x.lanes and self.instructions == AVX512:  # in one instruction
            halves = self.b.emit(f"bitcast {x} to <{2 * x.lanes} x i16>", "i16", 2 * x.lanes)
            return self.b.shuffle(halves, halves, range(1, halves.lanes, 2))
        if dtype == torch.bfloat16:
            x = self.b.binary("lshr", self.b.convert("bitcast", x, "i32"), 16)
        return self.b.resize(x, memory_type(dtype), signed=False) if x.element != memory_type(dtype) else x

    def from_memory(self, x: Val, dtype: torch.dtype) -> Val:
        b = self.b
        if dtype == torch.bfloat16 and x.lanes and self.instructions == AVX512:
            positions = (each for lane in range(x.lanes) for each in (x.lanes, lane))
            halves = b.shuffle(x, Val("zeroinitializer", "i16", x.lanes), positions)
            return b.emit(f"bitcast {halves} to <{x.lanes} x float>", "float", x.lanes)
        if dtype == torch.bfloat16:
            return b.convert("bitcast", b.binary("shl", b.resize(x, "i32", signed=False), 16), "float")
        return b.binary("icmp ne", x, 0) if dtype == torch.bool else x

    def reinterpret(self, x: Val, source: torch.dtype, dtype: torch.dtype) -> Val:
        return self.from_memory(
            self.b.convert("bitcast", self.to_memory(x, source), memory_type(dtype)), dtype
        )

    def all(self, conditions: Sequence[Val]) -> Val | None:
        return functools.reduce(functools.partial(self.b.binary, "and"), conditions) if conditions else None
