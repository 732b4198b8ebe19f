"""The CPU's short cuts for sums and for small whole numbers."""

import pytest
import torch

from tests.support.agree import STRICT, assert_agrees, fusing

ON_THE_CPU = {"interpret": False}


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
def test_whole_numbers_are_still_rounded_where_they_are_too_large(half):
    def fn(a, b, words):
        x, y, low, wrapped = (each.to(half) for each in (a, b, words & 15, (a & 15) - 8))
        results = (
            x - 8,
            x + y,
            x * y,
            low * y,
            (low - 8) * low,
            wrapped + x,
            (words & 4095).to(half),
            x * -0.0,
        )
        return [each.float() + 0.5 for each in results], results

    a = torch.arange(256).to(torch.uint8)
    assert_agrees(fn, (a[:, None], a.view(torch.int8), a.int() * 37), exact=True, options=ON_THE_CPU)


@pytest.mark.parametrize("length", [4096, 70001])
def test_a_long_sum_keeps_the_digits_that_float32_would_lose(length):
    x = torch.rand(3, length) + 1000
    with fusing():
        found = torch.compile(lambda x: x.sum(1), backend="fxfuse", options=STRICT | ON_THE_CPU)(x)
    torch.testing.assert_close(found, x.double().sum(1).float(), rtol=2**-23, atol=0)
