import math
import random

import pytest
import torch

import fxfuse
from tests.frontend.rewrite.support import GPU, fired, leaf
from tests.modes.problems import FLOATS, problem
from tests.modes.test_compiled import operands
from tests.support.agree import assert_agrees

CLOSE = {"exact": False, "tolerance": {"rtol": 1e-4, "atol": 1e-4}}


@pytest.mark.parametrize("equation", ["i,j->ji", "bik,bk->ib", "ti,jt->ij", "ij,j,i->i"])
def test_a_memory_bound_einsum_is_one_kernel(equation):
    report = fxfuse.explain(lambda *tensors: torch.einsum(equation, *tensors), operands(equation)[0])
    assert (report.rewrites, len(report.kernels), report.launches) == (["plan_einsum"], 1, 1)


@pytest.mark.parametrize(("equation", "rewrites"), [("isk,skj->ij", 1), ("bki,ks->bis", 1), ("ik,kj->ji", 0)])
def test_a_matmul_is_rearranged_only_to_save_a_copy(equation, rewrites):
    report = fxfuse.explain(lambda *tensors: torch.einsum(equation, tensors), operands(equation)[0])
    assert (len(report.rewrites), len(report.kernels), report.launches) == (rewrites, 0, 1)


def test_kernels_give_eagers_values_gradients_and_strides_at_any_size(device):
    make = lambda *shape: torch.randn(shape, device=device, requires_grad=True)
    calls = [(make(n, 5, 2 * n), make(1, 2 * n, 1)) for n in (4, 20)]
    assert_agrees(lambda a, b: torch.einsum("i...k, ...ku -> ...ui", a, b), calls, dynamic=True)


def test_a_cpu_keeps_its_blas():
    assert fired(lambda a, b: torch.einsum("ij,j", a, b), leaf(4, 30), leaf(30)) == []


def test_autocast_still_decides_the_dtype():
    def fn(a, b):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.einsum("ij,ij->i", a, b)

    assert fired(fn, leaf(4, 30), leaf(4, 30), target=GPU, exact=False) == ["plan_einsum"]


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 400), marks=pytest.mark.sweep)], ids=str)
def test_random_equations_keep_eagers_values_gradients_and_strides(seeds):
    firings = 0
    for seed in seeds:
        case = problem("contract", seed, dtypes=FLOATS[:1])
        a, b = (x.float().requires_grad_() for x in case.tensors[:2])
        if b.ndim and case.terms[1].count(case.terms[1][0]) == 1 and random.Random(seed).random() < 0.2:
            b = b[:1].detach().requires_grad_()  # einsum broadcasts an extent of 1
        equation = f"{case.terms[0]},{case.terms[1]}->{case.out}"
        firings += len(fired(lambda a, b, text=equation: torch.einsum(text, a, b), a, b, target=GPU, **CLOSE))
    assert firings > len(seeds) / 2


@pytest.mark.parametrize("planned", [False, True])
def test_several_operands_are_taken_in_eagers_order(planned, device):
    """A factor that is applied to each term, and not to their sum, overflows or makes NaN of infinity."""

    def fn(a, b, c):
        return torch.einsum("ij,j,i->i", a, b, c), torch.einsum("ij,j,j,i->i", a, b, b, c)

    a = torch.tensor([[1.0, -2], [100, -100], [1, 2]], device=device).repeat(1, 8)
    args = a, torch.ones(16, device=device), torch.tensor([math.inf, 3e37, 1], device=device)
    with torch.backends.opt_einsum.flags(enabled=planned and torch.backends.opt_einsum.is_available()):
        assert_agrees(fn, args, exact=True)
