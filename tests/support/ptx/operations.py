"""The instructions that compute from a thread's own registers, as NVIDIA's PTX manual defines them.

Each decoder checks an instruction's form, and gives an `Operation` on numpy arrays.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tests.support.ptx import floats
from tests.support.ptx.errors import UnknownInstruction
from tests.support.ptx.registers import all_bits, dtype_of, mask_dtype, reinterpreted

LOCAL_WINDOW = 1 << 60  # where generic addresses of local memory start: above all of the process's


@dataclass(frozen=True)
class Operation:
    sources: tuple[str, ...]  # their types
    compute: Callable  # to a result, or a tuple of them
    # From the operands and their masks of undefined bits, to the results' masks.
    # Without it, one undefined bit spoils all the results.
    spread: Callable | None = None


_DECODERS = {}


def operation(instruction):
    floating = any("f" in each for each in instruction.types)
    decoder = _DECODERS.get((instruction.opcode, floating))
    if decoder is None or not instruction.types:
        raise UnknownInstruction(instruction.text)
    found = decoder(instruction, instruction.types[-1])
    if len(found.sources) != len(instruction.sources):
        raise UnknownInstruction(instruction.text)
    return found


def _decodes(opcodes, floating=(False, True)):
    def register(decoder):
        _DECODERS.update({(opcode, kind): decoder for opcode in opcodes.split() for kind in floating})
        return decoder

    return register


_integers = functools.partial(_decodes, floating=[False])
_floats = functools.partial(_decodes, floating=[True])


def _bits(type):
    return dtype_of(type).itemsize * 8


def _moving(sources, compute, controls=0):
    """It only moves bits about, as its last few operands say. So it moves their masks likewise."""

    def spread(values, masks):
        data = len(values) - controls
        moved = compute(*masks[:data], *values[data:])
        for control in masks[data:]:
            moved = moved.view(mask_dtype(moved.dtype)) | all_bits(control != 0, moved.dtype)
        return moved

    return Operation(sources, compute, spread)


def _in_pairs(single, count):
    """An operation on each 16-bit half of its operands."""

    def compute(*operands):
        halves = (np.ascontiguousarray(x).view(np.uint16) for x in np.broadcast_arrays(*operands))
        return single(*halves).view(np.uint32)

    def spread(values, masks):
        either = functools.reduce(np.bitwise_or, masks).view(np.uint16)
        return all_bits(either != 0, either.dtype).view(np.uint32)

    return Operation(("b32",) * count, compute, spread)


# Moves


@_decodes("mov")
def _move(i, type):
    i.allow()
    type = type if type == "pred" else f"b{_bits(type)}"
    if (parts := max(len(i.targets), len(i.sources))) == 1:
        return _moving((type,), lambda x: x)
    part = f"b{_bits(type) // parts}"
    if len(i.targets) > 1:
        shifts = range(0, _bits(type), _bits(part))
        return _moving((type,), lambda x: tuple((x >> shift).astype(dtype_of(part)) for shift in shifts))
    return _moving(
        (part,) * parts, lambda *x: np.stack(np.broadcast_arrays(*x), 1).view(dtype_of(type))[:, 0]
    )


@_decodes("ld st")
def _parameter(i, type):
    i.allow("param", "param::entry", "param::func")
    return _moving((type if type[0] == "s" else f"b{_bits(type)}",), lambda x: x)


@_integers("cvta")
def _convert_address(i, type):
    i.allow("to", "global", "local")
    window = np.int64(LOCAL_WINDOW * ("local" in i.modifiers))
    return Operation(("s64",), lambda x: x - window if "to" in i.modifiers else x + window)


@_decodes("selp")
def _select(i, type):
    i.allow()
    return _moving((f"b{_bits(type)}",) * 2 + ("pred",), lambda a, b, chosen: np.where(chosen, a, b), 1)


@_integers("prmt")
def _permute_bytes(i, type):
    i.allow()

    def compute(a, b, selectors):
        both, result = b.astype(np.uint64) << 32 | a, 0
        for position in range(4):
            selector = selectors >> 4 * position
            byte = (both >> (selector & 7) * 8).astype(np.uint8)
            byte = np.where(selector & 8, (byte.view(np.int8) >> 7).view(np.uint8), byte)
            result = result | byte.astype(np.uint32) << 8 * position
        return result

    return _moving(("b32",) * 3, compute, 1)


# Bits


def _shifted(x, count, left):
    """A count past the width shifts every bit out."""
    width = x.itemsize * 8
    bounded = np.minimum(count, width - 1).astype(x.dtype)
    result = x << bounded if left else x >> bounded
    fills_with_sign = x.dtype.kind == "i" and not left
    return result if fills_with_sign else result * (count < width)


@_integers("shl shr")
def _shift(i, type):
    i.allow()
    compute = lambda x, count: _shifted(x.view(dtype_of(type)), count, i.opcode == "shl")
    return _moving((type, "u32"), compute, 1)


@_integers("shf")
def _funnel_shift(i, type):
    i.allow("l", "r", "wrap", "clamp")

    def compute(low, high, count):
        both = high.astype(np.uint64) << 32 | low
        count = count & 31 if "wrap" in i.modifiers else np.minimum(count, 32)
        return (both << count >> 32 if "l" in i.modifiers else both >> count).astype(np.uint32)

    return _moving(("b32",) * 3, compute, 1)


@_integers("bfe")
def _extract_bits(i, type):
    i.allow()

    def compute(x, start, length):
        spare = _bits(type) - np.minimum(length & 255, _bits(type))
        field = _shifted(x.view(dtype_of(type)), start & 255, left=False)
        return _shifted(_shifted(field, spare, left=True), spare, left=False)

    return _moving((type, "u32", "u32"), compute, 2)


@_integers("bfi")
def _insert_bits(i, type):
    i.allow()

    def compute(field, base, start, length):
        ones = _shifted(np.ones(1, base.dtype), length & 255, left=True) - 1
        place = _shifted(ones, start & 255, left=True)
        return base & ~place | _shifted(field, start & 255, left=True) & place

    return _moving((type, type, "u32", "u32"), compute, 2)


@_integers("and or xor")
def _logic(i, type):
    i.allow()

    def spread(values, masks):
        """A defined 0 decides an `and` alone, and a defined 1 an `or`."""
        undefined = masks[0] | masks[1]
        for value, mask in zip(values, masks) if i.opcode != "xor" else ():
            value = value.view(mask.dtype)
            undefined = undefined & (mask | (value if i.opcode == "and" else ~value))
        return undefined

    return Operation((type, type), getattr(np, f"bitwise_{i.opcode}"), spread)


@_integers("not")
def _not(i, type):
    i.allow()
    return Operation((type,), np.invert, lambda values, masks: masks[0])


@_integers("popc clz")
def _count_bits(i, type):
    i.allow()

    def leading_zeros(x):
        for shift in (1, 2, 4, 8, 16, 32)[: _bits(type).bit_length() - 1]:
            x = x | x >> shift
        return np.bitwise_count(~x)

    count = np.bitwise_count if i.opcode == "popc" else leading_zeros
    return Operation((type,), lambda x: count(x).astype(np.uint32))


# Integers

_INTEGER_FUNCTIONS = {
    "add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "min": np.minimum,
    "max": np.maximum,
}  # fmt: skip


@_integers("add sub neg abs min max addc subc")
def _integer_arithmetic(i, type):
    if "%carry" in i.sources + i.targets:
        i.allow("cc")
        return _with_carry(i, (type, type), lambda a, b: (a, b), subtract=i.opcode.startswith("sub"))
    i.allow("relu")
    function = _INTEGER_FUNCTIONS[i.opcode]
    compute = (lambda *x: np.maximum(function(*x), 0)) if "relu" in i.modifiers else function
    if type.endswith("x2"):
        return _in_pairs(
            lambda *halves: compute(*(x.view(dtype_of(type[:-2])) for x in halves)), function.nin
        )
    return Operation((type,) * function.nin, compute)


def _with_carry(i, types, terms, subtract=False):
    carries_in = "%carry" in i.sources

    def compute(*operands):
        a, b = (x.view(f"u{x.itemsize}") for x in terms(*operands[: len(types)]))
        carry = operands[-1].astype(a.dtype) if carries_in else a.dtype.type(0)
        result = a - b - carry if subtract else a + b + carry
        out = (a < b) | (a - b < carry) if subtract else (a + b < a) | (result < a + b)
        return (result, out) if "cc" in i.modifiers else result

    return Operation(types + ("pred",) * carries_in, compute)


def _high_half(a, b):
    if a.itemsize < 8:
        return (a.astype(f"{a.dtype.kind}8") * b >> 8 * a.itemsize).astype(a.dtype)
    x, y, low = a.view(np.uint64), b.view(np.uint64), 0xFFFF_FFFF
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    other = (x & low) * (y >> 32) + (middle & low)
    high = (x >> 32) * (y >> 32) + (middle >> 32) + (other >> 32)
    return (high - y * (a < 0) - x * (b < 0)).view(a.dtype)


@_integers("mul mad madc")
def _integer_product(i, type):
    i.allow("lo", "hi", "wide", "cc")
    result = f"{type[0]}{2 * _bits(type)}" if "wide" in i.modifiers else type
    product = _high_half if "hi" in i.modifiers else lambda a, b: np.multiply(a, b, dtype=dtype_of(result))
    if i.opcode == "mul":
        return Operation((type, type), product)
    if "%carry" in i.sources + i.targets:
        return _with_carry(i, (type,) * 3, lambda a, b, c: (product(a, b), c))
    return Operation((type, type, result), lambda a, b, c: product(a, b) + c)


@_integers("div rem")
def _integer_division(i, type):
    i.allow()

    def compute(a, b):
        """It truncates. The manual leaves division by zero open; here it gives all ones."""
        remainder = np.fmod(a, b)
        return np.where(b == 0, ~b, remainder if i.opcode == "rem" else (a - remainder) // b)

    return Operation((type, type), compute)


# Floats


def _widely(function):
    """An approximate instruction gives the nearest value here."""
    return lambda *x: function(*(each.astype(np.float64) for each in x))


_FLOAT_FUNCTIONS = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "rcp": np.reciprocal,
    "sqrt": np.sqrt, "rsqrt": _widely(lambda x: 1 / np.sqrt(x)), "ex2": _widely(np.exp2),
    "lg2": _widely(np.log2), "sin": _widely(np.sin), "cos": _widely(np.cos), "tanh": _widely(np.tanh),
}  # fmt: skip
_OPERANDS = {"add": 2, "sub": 2, "mul": 2, "div": 2, "min": 2, "max": 2, "fma": 3}  # the others have one


def _directed_function(i, type, mode):
    """Its result is exact, or as good for rounding in that direction."""
    if type == "f64" and i.opcode == "add":
        return lambda a, b: floats.directed(*floats.two_sum(a, b), mode)
    one = np.ones(1, np.float32)
    functions = {
        "add": lambda a, b: floats.fma_to_odd(a, one, b),
        "sub": lambda a, b: floats.fma_to_odd(a, one, -b),
        "mul": _widely(np.multiply),
        "fma": floats.fma_to_odd,
    }
    if type != "f32" or i.opcode not in functions:
        raise UnknownInstruction(i.text)
    return functions[i.opcode]


def _float_function(i, type, mode):
    if mode in floats.DIRECTED:
        return _directed_function(i, type, mode)
    if i.opcode == "fma":
        return {"f32": floats.fma32, "f64": floats.fma64}.get(type, floats.fma_to_odd)
    if i.opcode in ("min", "max"):
        return functools.partial(floats.extremum, i.opcode == "max", "NaN" in i.modifiers)
    if i.opcode == "div" and "approx" in i.modifiers:  # a times the reciprocal, which may underflow
        return lambda a, b: np.where(np.abs(b) > 2.0**126, a * np.copysign(np.float32(0), b), a / b)
    function = _FLOAT_FUNCTIONS[i.opcode]
    if type == "f64" and "ftz" in i.modifiers:  # these see and give only the upper 32 bits
        upper = lambda x: (x.view(np.uint64) >> 32 << 32).view(np.float64)
        return lambda x: upper(function(upper(x)))
    return function


def _mode(i):
    return next((each for each in i.modifiers if each in floats.DIRECTED), "rn")


def _limited(i, x):
    if "sat" in i.modifiers:
        return np.where(x > 0, np.minimum(x, 1), 0)
    return np.where(x <= 0, 0, x) if "relu" in i.modifiers else x


def _flushing(i, type):
    return floats.flushed if "ftz" in i.modifiers and type in ("f32", "f64") else lambda x: x


@_floats("add sub mul div fma min max rcp sqrt rsqrt ex2 lg2 sin cos tanh")
def _float_arithmetic(i, type):
    single, mode, count = type.removesuffix("x2"), _mode(i), _OPERANDS.get(i.opcode, 1)
    i.allow("rn", *floats.DIRECTED, "approx", "full", "sat", "relu", "NaN", *["ftz"] * ("16" not in type))
    function, flush = _float_function(i, single, mode), _flushing(i, single)

    def compute(*operands):
        result = function(*(flush(floats.decode(x, single)) for x in operands))
        return flush(floats.encode(_limited(i, result), single, mode))

    return Operation((type,) * count, compute) if single == type else _in_pairs(compute, count)


@_floats("neg abs copysign")
def _sign(i, type):
    i.allow(*["ftz"] * (type == "f32"))
    raw, flush = f"b{_bits(type)}", _flushing(i, type)
    sign = dtype_of(raw).type(0x8000_8000 if type.endswith("x2") else 1 << _bits(type) - 1)
    if i.opcode == "copysign":
        return Operation((raw, raw), lambda signed, x: signed & sign | x & ~sign)
    change = (lambda x: x ^ sign) if i.opcode == "neg" else (lambda x: x & ~sign)
    return Operation((type,), lambda x: change(flush(x).view(sign.dtype)), lambda values, masks: masks[0])


# Comparisons and conversions

_ORDERS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater,
    "ge": np.greater_equal, "lo": np.less, "ls": np.less_equal, "hi": np.greater, "hs": np.greater_equal,
}  # fmt: skip
# With a "u", a comparison also holds if either side is NaN.
_FLOAT_ORDERS = _ORDERS | {
    "ne": lambda a, b: (a < b) | (a > b), "neu": np.not_equal, "equ": lambda a, b: ~((a < b) | (a > b)),
    "ltu": lambda a, b: ~(a >= b), "leu": lambda a, b: ~(a > b), "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b), "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
}  # fmt: skip


@_decodes("setp")
def _compare(i, type):
    orders, single = _FLOAT_ORDERS if "f" in type else _ORDERS, type.removesuffix("x2")
    i.allow(*orders, *["ftz"] * (type == "f32"))
    if len(i.targets) != 1 + (single != type):
        raise UnknownInstruction(i.text)
    order, flush = orders[i.modifiers[0]], _flushing(i, type)
    compare = lambda a, b: order(flush(floats.decode(a, single)), flush(floats.decode(b, single)))
    if single == type:
        return Operation((type, type), compare)
    halves = lambda x: [(x >> shift).astype(np.uint16) for shift in (0, 16)]
    return Operation(
        (type, type),
        lambda a, b: tuple(map(compare, halves(a), halves(b))),
        lambda values, masks: tuple(half != 0 for half in halves(masks[0] | masks[1])),
    )


@_integers("cvt")
def _resize(i, source):
    i.allow()
    return _moving((source,), lambda x: reinterpreted(x.view(dtype_of(source)), dtype_of(i.types[0])))


_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@_floats("cvt")
def _convert(i, source):
    target, mode = i.types[0].removesuffix("x2"), _mode(i)
    directed = floats.DIRECTED if target == "f32" and source not in ("s64", "u64") else ()
    i.allow("rn", *directed, *_TO_WHOLE, "ftz", "sat", "relu")
    whole = next((_TO_WHOLE[each] for each in i.modifiers if each in _TO_WHOLE), lambda x: x)
    flush_source, flush_target = (_flushing(i, type if type == "f32" else "") for type in (source, target))

    def convert(x):
        if "f" in source:
            x = whole(flush_source(floats.decode(x, source)))
        if "f" not in target:
            return floats.to_integer(x, dtype_of(target))
        return flush_target(floats.encode(_limited(i, x), target, mode))

    if target == i.types[0]:
        return Operation((source,), convert)
    pack = lambda high, low: high.astype(np.uint32) << 16 | low
    return Operation(
        (source, source),
        lambda high, low: pack(convert(high), convert(low)),
        lambda values, masks: pack(*(all_bits(mask != 0, np.dtype("u2")) for mask in masks)),
    )
