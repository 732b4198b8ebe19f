"""The interpreter accepts texts that Triton's compiler doesn't, so each one is built for a real GPU."""

import itertools
import re

import pytest
import torch

from fxfuse.backends.triton.build import build
from fxfuse.backends.triton.codegen.philox import PHILOX
from fxfuse.backends.triton.primitives import TRITON_PRIMITIVES
from fxfuse.backends.triton.source import KernelSource, Param
from fxfuse.ir.dtypes import DTYPES
from fxfuse.ir.primitives import PRIMITIVES

pytest.importorskip("triton")

TYPES = {
    torch.bool: "i1", torch.uint8: "u8", torch.int8: "i8", torch.int16: "i16", torch.int32: "i32",
    torch.int64: "i64", torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32",
    torch.float64: "fp64",
}  # fmt: skip
HEADER = f"""\
import triton
import triton.language as tl
from triton.language.extra import libdevice

{PHILOX}
@triton.jit
def primitives(source, out):
    i = tl.arange(0, 32)
    x, y, z = tl.load(source + i), tl.load(source + 32 + i), tl.load(source + 64 + i)
    c = x.to(tl.float32) < 1
"""


def built(names, dtype, fast=False, operands=(("x", "y", "z") * 2,)):
    lines = []
    for name in names:
        template = TRITON_PRIMITIVES[name].template(dtype, fast)
        for given in operands:
            text = template.format(*(("c", *given) if name == "where" else given))
            result = "tl.int1" if PRIMITIVES[name].result else "x.dtype"
            lines += [f"value = {text}", f"tl.static_assert(value.dtype == {result}, {name!r})"]
            lines += [f"tl.store(out + {32 * len(lines)} + i, value)"]
    text = HEADER + "".join(f"    {line}\n" for line in lines)
    params = (Param("source", f"*{TYPES[dtype]}"), Param("out", f"*{TYPES[dtype]}"))
    (binary,) = build([KernelSource("primitives", text, params, (), warps=1, fast=fast)], 90)
    if isinstance(binary, Exception):
        raise binary
    assert binary.ptx.count("st.global") == len(lines) // 3
    return binary


def test_every_primitive_has_a_text_that_uses_all_its_operands():
    assert TRITON_PRIMITIVES.keys() == PRIMITIVES.keys()
    for name, primitive in PRIMITIVES.items():
        for dtype, fast in itertools.product(primitive.takes, (False, True)):
            used = set(re.findall(r"\{(\d)\}", TRITON_PRIMITIVES[name].template(dtype, fast)))
            assert used == set("012345"[: primitive.arity]), name


@pytest.mark.parametrize("dtype", sorted(DTYPES, key=str), ids=str)
def test_every_primitive_builds_and_keeps_its_type(dtype):
    built([name for name, primitive in PRIMITIVES.items() if dtype in primitive.takes], dtype)


@pytest.mark.parametrize(("dtype", "literal"), [(torch.float32, "2.5"), (torch.int32, "3")], ids=str)
def test_an_operand_may_be_a_literal(dtype, literal):
    binary = [name for name, each in PRIMITIVES.items() if dtype in each.takes and each.arity > 1]
    built(binary, dtype, operands=(("x", literal, literal), (literal, "y", "z")))


def test_the_fast_texts_build():
    built([name for name, primitive in TRITON_PRIMITIVES.items() if primitive.fast], torch.float32, fast=True)


def test_exact_primitives_neither_approximate_nor_flush_nor_contract():
    exact = "add sub mul div sqrt neg abs maximum minimum fmax fmin floor ceil trunc rint copysign"
    for dtype in torch.float32, torch.float64:
        ptx = built(exact.split(), dtype).ptx
        assert not any(word in ptx for word in (".approx", ".full", ".ftz", "fma.")), ptx
