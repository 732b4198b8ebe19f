import math

import pytest
import torch

from fxfuse.numerics.accuracy import dropped_rounding, sum_fault, value_fault
from fxfuse.numerics.distance import distance
from fxfuse.numerics.reference import in_float64


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(("times", "passes"), [(1.9, True), (2.1, False)])
def test_twice_eagers_error_is_the_bound(times, passes):
    x = randn(500)
    reference = lambda nudge: in_float64(nudge)(x)
    want, got = x * 1.001, x * (1 + times * 0.001)
    assert (value_fault("reorder", got, want, reference) is None) == passes
    assert (sum_fault(got, want, reference, x.dtype, strict=True) is None) == passes


def test_exact_tells_zeros_apart_and_not_nans():
    want = torch.tensor([math.nan, 0.0])
    assert value_fault("exact", torch.tensor([-math.nan, 0.0]), want) is None
    assert value_fault("exact", -want, want) == (1,)


def test_a_dropped_rounding_is_found():
    x = (randn(500).sigmoid() + 1).bfloat16()  # of like sizes, so that no few elements decide the norm
    chain = lambda x: x * x * x * x
    reference = lambda nudge: chain(in_float64(nudge)(x))
    assert dropped_rounding(chain(x.float()).bfloat16(), chain(x), reference) is not None


@pytest.mark.parametrize("scale", [1e-300, 1e308])
def test_a_wrong_result_is_found_where_squares_leave_the_range(scale):
    want = torch.full((100,), scale, dtype=torch.float64)
    assert value_fault("reorder", want / 2, want) is not None
    assert distance(want / 2, want).worst == 0.5
