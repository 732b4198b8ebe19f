"""Every way to run an operation treats NaN alike, and adds half precision in float32."""

import math

import pytest
import torch
from torch.testing import assert_close

from fxfuse import modes
from tests.modes.test_functions import path  # noqa: F401
from tests.support.agree import STRICT

NAN = math.nan
ZEROS = [0, -0.0, 1e-60, torch.tensor(0.0)]


def with_nan(*shape, **keywords):
    x = torch.ones(shape, **keywords)
    x.view(-1)[0] = NAN
    return x


def zero_factors(zero, dtype, device, options=None):
    """Each result, and the value that it must have. A sum of 2 terms is fused, and one of 40 a matmul."""
    make = lambda *shape: with_nan(*shape, dtype=dtype, device=device)
    first_row, corner = make(3, 1).expand(3, 3) * 0, make(3, 3)
    for k in (2, 40):
        a, b = make(3, k), torch.ones(k, 3, dtype=dtype, device=device)
        product = lambda a=a, b=b, **keywords: modes.contract(
            a, "ik", b, "kj", "ij", options=options, **keywords
        )
        yield product(alpha=zero), first_row
        yield product(alpha=zero, c=b[0].expand(3, 3)), first_row + 1
        yield product(alpha=zero, c=corner.flip(0), beta=zero), first_row
        yield product(a=b.t(), c=corner, beta=zero), torch.full_like(corner, k)
    yield modes.contract(a, "ik", b[:, 0], "k", "i", alpha=zero, options=options), first_row[:, 0]
    yield (
        modes.reduce(a, "ik", "i", alpha=zero, c=corner[0].flip(0), beta=zero, options=options),
        first_row[:, 0],
    )
    yield modes.permute(corner, (1, 0), alpha=zero, options=options), corner * 0
    ones = (torch.ones_like(corner), "ij")
    yield modes.elementwise_binary(*ones, corner, "ij", "ij", beta=zero, options=options), corner
    yield modes.elementwise_trinary(*ones, *ones, corner, "ij", "ij", gamma=zero, options=options), corner * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_zero_times_nan_is_nan_for_all_but_the_addend(dtype, path):  # noqa: F811
    device, options = path
    for zero in ZEROS:
        for position, (got, want) in enumerate(zero_factors(zero, dtype, device, options)):
            assert_close(got, want, equal_nan=True, msg=f"case {position}, with a factor of {zero!r}")


def test_so_it_is_inside_torch_compile(device):
    def fn(a, b, c):
        product = lambda **keywords: modes.contract(a, "ik", b, "kj", "ij", alpha=0, **keywords)
        return product(), product(c=c, beta=0)

    a, b, c = with_nan(3, 40, device=device), torch.ones(40, 3, device=device), with_nan(3, 3, device=device)
    for got in torch.compile(fn, backend="fxfuse", fullgraph=True, options=STRICT)(a, b, c.flip(0)):
        assert_close(got, a @ b * 0, equal_nan=True)


@pytest.mark.parametrize("k", [2, 40])
def test_an_addend_that_is_left_out_gets_zeros_whatever_the_gradient(k, path):  # noqa: F811
    device, options = path
    a, c = torch.ones(3, k, device=device), torch.ones(3, 3, device=device, requires_grad=True)
    for zero in ZEROS:
        result = modes.contract(a, "ik", a, "jk", "ij", c=c, beta=zero, options=options)
        assert not torch.autograd.grad(result, c, with_nan(3, 3, device=device))[0].any()


@pytest.mark.parametrize(
    ("equation", "dtype"),
    [
        ("bki,kj->bji", torch.bfloat16),
        ("bki,kj->bji", torch.float16),
        ("bki,ib->k", torch.bfloat16),
        ("bki,j->kj", torch.bfloat16),
        ("bki,bki->", torch.bfloat16),
    ],
)
def test_half_precision_is_rounded_once_where_terms_cancel(equation, dtype, path):  # noqa: F811
    device, options = path
    extents = {"b": 8, "k": 12, "i": 32, "j": 33}
    (p, q), out = equation.split("->")[0].split(","), equation.split("->")[1]
    a, b = (torch.randn([extents[mode] for mode in term]) + 4 for term in (p, q))
    a[4:] *= -1
    a, b = (x.to(device, dtype).requires_grad_() for x in (a, b))
    results = []
    for result in (
        modes.contract(a, p, b, q, out, options=options),
        torch.einsum(equation, a.double(), b.double()),
    ):
        results.append([result.to(dtype), *torch.autograd.grad(result.sum(), (a, b))])
    assert_close(*results, rtol=torch.finfo(dtype).eps, atol=0.02)


def test_threads_do_not_round_their_parts_of_a_sum():
    x = torch.ones(1 << 17, dtype=torch.bfloat16)
    x[1 << 16 :] = -1
    x[0] = 2
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        assert modes.reduce(x, "i", "").item() == 1
    finally:
        torch.set_num_threads(threads)
