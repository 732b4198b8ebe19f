"""With default options no rule adds a rounding, drops one, or narrows a sum: from source to result."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fxfuse import backend
from fxfuse.frontend.rules import concatenation, matmul
from fxfuse.ir.steps import Call
from tests.support.agree import STRICT, observe, watching

HALVES = [torch.bfloat16, torch.float16]
CUDA_ONLY = ("mm.dtype", "bmm.dtype")


def compiled(fn, **keywords):
    return torch.compile(fn, backend="fxfuse", fullgraph=True, **keywords)


def assert_as_accurate(got, want, ideal):
    for role in ("output", "gradient"):
        for position, (a, b, best) in enumerate(zip(got[role], want[role], ideal[role], strict=True)):
            assert a.dtype == b.dtype and a.shape == b.shape
            assert (a - best).norm() <= 2 * (b - best).norm(), f"{role} {position}"


def products_in_float32(built):
    calls = [each for each in built.plans[0].program.commands if isinstance(each, Call)]
    return sum(str(call.target).removeprefix("aten.") in CUDA_ONLY for call in calls)


def in_float64(args):
    return [x.detach().double().requires_grad_(x.requires_grad) for x in args]


def cancelling(dtype, device="cpu", rows=256, width=256):
    """Two parts whose products are large, and nearly opposite."""
    a, v = torch.randn(rows, width) + 8, torch.randn(8, width) + 8
    args = a, a + 0.05 * torch.randn_like(a), torch.cat([v, -v], 1).t(), torch.randn(8)
    return [x.to(device, dtype).contiguous().requires_grad_() for x in args]


def every_product(a, b, w, bias):
    """Each has cats of its own, since one that is shared must be built anyway."""
    join = lambda n, *shape: torch.cat([a[n:].view(*shape), b[n:].view(*shape)], -1)
    width = a.shape[1]
    return (
        join(0, -1, width) @ w,
        torch.addmm(bias, join(2, -1, width), w, beta=0.5, alpha=2),
        F.linear(join(4, 2, -1, width), w.t(), bias).relu(),
        join(6, 2, -1, width) @ w.expand(2, -1, -1),
        w[:, 0] @ torch.cat([a[8:].t(), b[8:].t()]),
    )


@pytest.fixture
def float32_products(device, monkeypatch):
    """The rules fire at any size, and a CPU gets the ops that only CUDA has."""
    monkeypatch.setattr(concatenation, "worthwhile", lambda pays, reason: None)
    if device != "cpu":
        yield
        return
    backend_for = backend.backend_for
    monkeypatch.setattr(backend, "backend_for", lambda *args: replace(backend_for(*args), like_cuda=True))
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in CUDA_ONLY:
            library.impl(op, lambda a, b, dtype: (a.double() @ b.double()).to(dtype), "CPU")
        yield


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.float16, False), (torch.bfloat16, True)])
def test_partial_products_stay_in_float32(dtype, autocast, device, float32_products):
    args = cancelling(dtype, device, rows=48, width=64)
    args[2:] = [x.detach().float().requires_grad_() if autocast else x for x in args[2:]]

    def fn(*args):
        with torch.autocast(device, dtype, enabled=autocast):
            return every_product(*args)

    with watching() as built:
        got = observe(compiled(fn, options=STRICT), args)
    assert products_in_float32(built) == 2 * 5
    assert_as_accurate(got, observe(fn, args), observe(every_product, in_float64(args)))


def test_partial_products_do_not_overflow_at_any_size(device, float32_products):
    fn = compiled(lambda a, b, w: torch.cat([a, b], 1) @ w, options=STRICT, dynamic=True)
    with watching() as built:
        for rows, width in ((9, 512), (20, 304)):
            a = torch.ones(rows, width, dtype=torch.float16, device=device)
            assert not fn(a, -a, a.new_full((2 * width, 4), 256)).any()
    assert products_in_float32(built) == 2


@pytest.mark.parametrize("dtype", HALVES)
def test_a_cpu_gives_eagers_products_in_half_precision(dtype):
    def fn(a, b, w, bias):
        overflows = torch.cat([a * 16, b * 16], 1) @ w
        return *every_product(a, b, w, bias), overflows, torch.einsum("ij,jk->ik", torch.cat([b, a], 1), w)

    args = [x.detach() for x in cancelling(dtype)]
    want = fn(*args)
    torch.testing.assert_close(compiled(fn, options={"fuse": False})(*args), want, rtol=0, atol=0)
    for got, eagers, best in zip(compiled(fn)(*args), want, fn(*in_float64(args))):
        is_a_kernel = got.ndim == 1  # a product with a vector, which adds in another order
        assert torch.equal(got, eagers) or (is_a_kernel and (got - best).norm() <= 2 * (eagers - best).norm())


def test_a_cpu_does_not_add_small_products_onto_a_large_one(monkeypatch):
    monkeypatch.setattr(concatenation, "worthwhile", lambda pays, reason: None)
    fn = lambda a, b, w: torch.cat([a, b], 1) @ w
    args = torch.randn(9, 1) * 1e5, torch.randn(9, 4096), torch.randn(4097, 64)
    assert_as_accurate(observe(compiled(fn), args), observe(fn, args), observe(fn, in_float64(args)))


def test_a_bias_is_added_to_the_finished_and_rounded_product():
    def fn(x, w, bias):
        results = []
        for dtype in (*HALVES, torch.float32):
            a, b, c = (each.to(dtype) for each in (x, w, bias))
            results += [a @ b + c, c + F.linear(a, b.t())]
        with torch.autocast("cpu"):
            return *results, x @ w + bias, x.bfloat16() @ w + bias.bfloat16()

    args = torch.randn(9, 4096), torch.randn(4096, 6), torch.randn(6) * 100
    torch.testing.assert_close(compiled(fn)(*args), fn(*args), rtol=0, atol=0)


def test_addmm_is_not_taken_apart_under_autocast(device, monkeypatch):
    def fn(bias, a, b):
        with torch.autocast(device, torch.bfloat16):
            return torch.addmm(bias, a, b).relu() * 2

    monkeypatch.setattr(matmul, "worthwhile", lambda pays, reason: None)
    a, b = torch.randn(16, 64, device=device), torch.randn(64, 16, device=device)
    args = -(a @ b).bfloat16(), a, b
    assert torch.equal(compiled(fn, options=STRICT)(*args), fn(*args))


def test_an_einsums_gradient_is_not_summed_over_rounded_batches():
    fn = lambda x, w: (torch.einsum("bki,kj->bji", x, w) * signs).sum()
    signs = torch.tensor([1.0, -1] * 4).view(8, 1, 1).bfloat16()
    args = [(torch.randn(shape) + 8).bfloat16().requires_grad_() for shape in ((8, 12, 32), (12, 33))]
    got, want = (observe(each, args)["gradient"][1] for each in (compiled(fn), fn))
    ideal = observe(fn, in_float64(args))["gradient"][1]
    assert (got - ideal).norm() <= 2 * (want - ideal).norm()
