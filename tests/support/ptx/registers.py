"""The registers of some threads, and which of their bits are undefined.

Compiled code often computes with a register that only some lanes have written, and then drops the others'
results. So undefined bits are passed along, and are a fault only where they reach memory, an address or a
branch.
"""

import functools

import numpy as np

from tests.support.ptx.errors import Fault, UnknownInstruction

BOOL, WORD, ADDRESS = np.dtype(bool), np.dtype(np.uint32), np.dtype(np.int64)
_HELD_AS = {"pred": "?", "f32": "f4", "f64": "f8", "f16": "u2", "bf16": "u2"}


@functools.cache
def dtype_of(type):
    if type.endswith("x2"):
        return np.dtype("u4")
    return np.dtype(_HELD_AS.get(type) or f"{'i' if type[0] == 's' else 'u'}{int(type[1:]) // 8}")


def mask_dtype(dtype):
    return dtype if dtype.kind == "b" else np.dtype(f"u{dtype.itemsize}")


def reinterpreted(x, dtype):
    """The same bits, cut or extended. A value that was written as signed is extended by its sign."""
    if x.dtype == dtype:
        return x
    if x.itemsize == dtype.itemsize and dtype.kind != "b":
        return x.view(dtype)
    integers = x.view(mask_dtype(x.dtype)) if x.dtype.kind == "f" else x
    return integers.astype(mask_dtype(dtype)).view(dtype)


def all_bits(where, dtype):
    """A mask of undefined bits, which has all of them where the condition holds."""
    dtype = mask_dtype(dtype)
    return where if dtype.kind == "b" else np.negative(where.astype(dtype))


@functools.cache
def _literal(text, dtype):
    try:
        bits = int(text[2:], 16) if text[:2].lower() in ("0f", "0d") else int(text.rstrip("U"), 0)
    except ValueError:
        raise UnknownInstruction(f"the operand {text}") from None
    return reinterpreted(np.array([bits % 2**64], np.uint64), dtype)


def is_literal(operand):
    return operand[0] in "-0123456789"


class Registers:
    """An array has an element for each thread, or one for them all. None is ever changed in place."""

    def __init__(self, values):
        self.values = values
        self.masks = {}  # of undefined bits, for the registers that have any

    def read(self, operand, dtype):
        if (value := self.values.get(operand)) is not None:
            return reinterpreted(value, dtype)
        if operand[0] == "!":
            return ~self.read(operand[1:], dtype)
        return _literal(operand, dtype) if is_literal(operand) else np.zeros(1, dtype)

    def undefined(self, operand, dtype):
        """The mask of its undefined bits, or None."""
        if (mask := self.masks.get(operand)) is not None:
            return reinterpreted(mask, mask_dtype(dtype))
        if operand in self.values or is_literal(operand):
            return None
        return self.undefined(operand[1:], dtype) if operand[0] == "!" else all_bits(np.ones(1, bool), dtype)

    def read_defined(self, operand, dtype, active):
        mask = self.undefined(operand, dtype)
        if mask is not None and (mask if active is None else mask * active).any():
            raise Fault(f"{operand} depends on a register that nothing wrote")
        return self.read(operand, dtype)

    def write(self, name, value, undefined=None, active=None):
        """In the `active` threads, or in all."""
        if active is not None:
            old = self.values.get(name, value)
            dtype = old.dtype if old.itemsize > value.itemsize else value.dtype
            masks = [undefined, self.undefined(name, dtype)]
            if masks[0] is not None or masks[1] is not None:
                new, kept = (0 if each is None else reinterpreted(each, mask_dtype(dtype)) for each in masks)
                undefined = np.where(active, new, kept).astype(mask_dtype(dtype))
            value = np.where(active, reinterpreted(value, dtype), reinterpreted(old, dtype))
        self.values[name] = value
        if undefined is not None and undefined.any():
            self.masks[name] = undefined
        else:
            self.masks.pop(name, None)

    def forget(self, name):
        self.values.pop(name, None)
        self.masks.pop(name, None)
