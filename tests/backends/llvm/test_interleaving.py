"""Pairs, colours and repeats are stored as whole vectors."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.support.agree import STRICT, assert_same, observe, watching
from tests.support.cpus import HOST, RUNNABLE, allocating_with_fences, compiling_for, fence


def interleaved(x, image):
    pairs = x.unflatten(-1, (-1, 2))
    turned = torch.stack([-pairs[..., 1], pairs[..., 0]], -1).flatten(-2) * x
    colours = (image + 1).permute(0, 2, 3, 1).contiguous()
    return turned, colours, F.interpolate(x * 2, scale_factor=(1, 3)), F.interpolate(x - 1, scale_factor=4)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.float32, False), (torch.uint8, True)], ids=str)
@pytest.mark.parametrize("instructions", RUNNABLE, ids=lambda each: each.name)
def test_short_fastest_axes_are_woven_in_registers(instructions, dtype, dynamic):
    x = torch.randint(100, (2, 3, 5, 86)).to(dtype)
    with watching() as built, compiling_for(replace(HOST, instructions=instructions)):
        compiled = torch.compile(interleaved, backend="fxfuse", options=STRICT)
        for at_end in (True, False):
            fenced = fence([x.clone(), x.clone()], at_end)
            if dynamic:
                torch._dynamo.mark_dynamic(fenced[0], 0)
            with allocating_with_fences(at_end):
                assert_same(observe(compiled, fenced), observe(interleaved, [x, x.clone()]), exact=True)
    assert not built.eager_calls and not any("masked.scatter" in kernel.module for kernel in built.kernels)


@pytest.mark.parametrize("length", [2, 17, 301])
def test_pairs_are_updated_in_place_at_any_length(length):
    def scale(x, gains):
        return x.mul_(gains[:, None]).add_(torch.arange(2))

    make = lambda: fence([torch.arange(2.0 * length).view(-1, 2), torch.arange(1.0 * length)], at_end=True)
    compiled, args = torch.compile(scale, backend="fxfuse", options={"on_error": "raise"}), make()
    torch._dynamo.maybe_mark_dynamic(args[0], 0)
    with watching() as built:
        assert_same(observe(compiled, args), observe(scale, make()), exact=True)
    assert built.kernels
