"""The gradients of products have eager's NaNs, infinities and overflows."""

from math import inf, nan

import torch
from torch.utils.checkpoint import checkpoint

from tests.support.agree import STRICT
from tests.support.scenarios import assert_plays_alike, like_eager

BIG, SMALL = 2.0**100, 2.0**-100
ROWS = [
    [2, -4, 0.5, 8],
    [2, inf, 4, 1],
    [nan, 1, 2, 4],
    [SMALL, BIG, BIG, 1],
    [SMALL, SMALL, 2, 1],
    [2, 0, inf, 4],
    [2, 4, 0, -8],
    [0, 2, 0, inf],
    [2, 0, 4, 0],
]


def gradients(fn, x, count):
    leaves = [x.clone().requires_grad_() for _ in range(count)]
    results = fn(*leaves)
    found = torch.autograd.grad(results, leaves, [torch.full_like(each, 2) for each in results])
    # Eager's layout depends on whether an element is zero.
    return [each.clone(memory_format=torch.contiguous_format) for each in found]


@like_eager
def test_products_have_eagers_gradient_on_special_values(compile, device):
    def fn(a, b, c, d, e, f):
        inner = checkpoint(lambda x: (x * 2).prod(-1), d, use_reentrant=False)
        return (
            a[0].prod(),
            b.prod(1),
            torch.prod(c.t(), 0, keepdim=True),
            inner,
            e.cumprod(1),
            f.t().cumprod(-2),
        )

    compiled = compile(fn)
    return [gradients(compiled, torch.tensor([row, ROWS[0]], device=device), 6) for row in ROWS]


@like_eager
def test_products_of_dynamic_sizes_and_other_dtypes_have_eagers_gradient(compile, device):
    def fn(a, b, c):
        return a.prod(dtype=torch.float64), b.prod(0), c.cumprod(1)

    compiled = compile(fn, dynamic=True)
    return [gradients(compiled, torch.tensor(ROWS[:count], device=device), 3) for count in (2, 5, 9)]


def test_a_product_of_one_element_has_eagers_gradient(device):
    def scenario(compile, device):
        return gradients(compile(lambda x: [x.prod(1)]), torch.tensor([[inf], [2]], device=device), 1)

    assert_plays_alike(scenario, device, backend="fxfuse", options=STRICT)
