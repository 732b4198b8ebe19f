"""Small kernels written as the code generator would hand them over."""

import textwrap

from fxfuse.backends.triton.source import KernelSource, Param

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n\n"


def kernel(signature, body, helpers="", name="probe", warps=4, fast=False, **constants):
    """`signature` is like "x:*fp32:16 n:i32", where 16 promises a multiple of 16."""
    params = tuple(Param(*part.split(":")[:2], part.endswith(":16")) for part in signature.split())
    names = ", ".join([*(p.name for p in params), *(f"{c}: tl.constexpr" for c in constants)])
    body = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    text = f"{HEADER}{textwrap.dedent(helpers)}\n@triton.jit\ndef {name}({names}):\n{body}\n"
    return KernelSource(name, text, params, tuple(constants.items()), warps, fast, "device_assert" in body)


def scale(name="scale", block=128, **options):
    body = """
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + i, tl.load(x + i, i < n) * factor + 1, i < n)
    """
    return kernel("x:*fp32:16 out:*fp32:16 n:i32 factor:fp32", body, name=name, BLOCK=block, **options)
