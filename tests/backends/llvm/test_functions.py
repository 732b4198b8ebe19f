"""The inline float32 functions against float64. `pytest -m sweep -s` tries every input, with a report."""

import math
from dataclasses import replace

import pytest
import torch

from fxfuse.backends.llvm.cpu import SSE2
from tests.support.agree import STRICT, fusing
from tests.support.cpus import HOST, RUNNABLE, compiling_for

# The worst error in ulp, with and without FMA. docs/cpu.md has the same figures.
WORST = {
    "exp": (0.92, 1.19),
    "exp2": (0.88, 1.08),
    "expm1": (1.53, 1.66),
    "log": (0.89, 1.0),
    "log2": (1.23, 2.1),
    "log1p": (0.98, 1.3),
    "tanh": (2.57, 2.7),
    "erf": (2.16, 2.6),
    "erfinv": (3.60, 4.0),
    "sin": (1.54, 1.6),
    "cos": (1.54, 1.6),
}
SPECIAL = torch.tensor([0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan])
CHUNK = 1 << 18


def ulps(found, exact):
    """Infinite for a wrong NaN, infinity or sign."""
    rounded = exact.float()
    binade = (exact.abs().view(torch.int64) & 0x7FF << 52).view(torch.float64).clamp(2.0**-126, 2.0**127)
    distance = (found.double().clamp(-(2.0**128), 2.0**128) - exact.clamp(-(2.0**128), 2.0**128)).abs()
    error = torch.where(found.isinf() & (found == rounded), 0, distance / binade * 2**23)
    is_same_kind = (found.view(torch.int32) < 0) == (rounded.view(torch.int32) < 0)
    error = torch.where(is_same_kind & ~found.isnan(), error, math.inf)
    return torch.where(exact.isnan(), torch.where(found.isnan(), 0, math.inf), error).max()


def worst_error(name, instructions, chunks):
    function = getattr(torch, name)
    compiled = lambda fn: torch.compile(fn, backend="fxfuse", options=STRICT, dynamic=False)
    ours, measure = compiled(lambda x: function(x)), compiled(ulps)
    first = torch.ones(CHUNK)
    with fusing(), compiling_for(replace(HOST, instructions=instructions)):
        ours(first)
    with compiling_for():
        return max(measure(ours(x), function(x.double())).item() for x in chunks)


@pytest.mark.parametrize("name", WORST)
@pytest.mark.parametrize("instructions", RUNNABLE, ids=lambda each: each.name)
def test_a_function_is_accurate_on_a_sample(name, instructions):
    x = torch.cat([torch.arange(-(2**31), 2**31, 8191).int().view(torch.float32), SPECIAL])
    with fusing(), compiling_for(replace(HOST, instructions=instructions)):
        found = torch.compile(lambda x: getattr(torch, name)(x), backend="fxfuse", options=STRICT)(x)
    assert ulps(found, getattr(torch, name)(x.double())) <= WORST[name][not instructions.has_fma]


@pytest.mark.sweep
@pytest.mark.parametrize("name", WORST)
@pytest.mark.parametrize("instructions", {HOST.instructions, RUNNABLE[0]}, ids=lambda each: each.name)
def test_a_function_is_accurate_on_every_input(name, instructions):
    low = torch.arange(CHUNK, dtype=torch.int32)
    chunks = ((low + start).view(torch.float32) for start in range(-(2**31), 2**31, CHUNK))
    worst = worst_error(name, instructions, chunks)
    print(f"{name} with {instructions.name}: {worst:.2f} ulp")
    assert worst <= WORST[name][not instructions.has_fma]


@pytest.mark.skipif(SSE2 not in RUNNABLE, reason="only baseline x86-64 converts float16 by arithmetic")
def test_float16_is_converted_exactly_with_no_instruction_for_it():
    halves = torch.arange(-(2**15), 2**15).short().view(torch.float16)
    bits = halves.float().view(torch.int32)
    singles = torch.cat([(bits + step).view(torch.float32) for step in (-1, 0, 0xFFF, 0x1000, 0x1001)])
    singles = torch.cat([singles, singles * 2.0**-8, singles * 1.5, singles * 2.0**20])
    with fusing(), compiling_for(replace(HOST, instructions=SSE2)):
        found = torch.compile(lambda a, b: (a.float(), b.half()), backend="fxfuse", options=STRICT)(
            halves, singles
        )
    for got, want in zip(found, (halves.float(), singles.half())):
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got[want == 0].signbit(), want[want == 0].signbit())
