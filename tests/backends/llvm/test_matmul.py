import itertools
from dataclasses import replace
from unittest import mock

import pytest
import torch

from fxfuse.backends.llvm import matmul
from fxfuse.backends.llvm.cpu import AVX512
from tests.support.agree import STRICT, assert_same, observe
from tests.support.cpus import HOST, compiling_for, fence

pytestmark = pytest.mark.skipif(HOST.instructions != AVX512, reason="needs AVX-512")


@pytest.fixture
def launches():
    with mock.patch.object(matmul, "_kernel", wraps=matmul._kernel) as counted:
        yield counted


def laid_out(x, transposed, gaps=3):
    x = x.t() if transposed else x
    padded = (
        torch.cat([x, x[:, :gaps]], 1).flatten()[:-gaps].clone().as_strided(x.shape, (x.size(1) + gaps, 1))
    )
    return padded.t() if transposed else padded


@pytest.mark.parametrize(("rows", "depth", "columns"), [(49, 531, 67), (101, 33, 333), (96, 512, 256)])
def test_every_layout_is_exact_on_whole_numbers_and_stays_inside(rows, depth, columns, launches):
    whole = lambda *sizes: torch.randint(-4, 5, sizes).float()
    a, b, bias, full = whole(rows, depth), whole(depth, columns), whole(columns), whole(rows, columns)
    for turn_a, turn_b, at_end in itertools.product((False, True), repeat=3):
        operands = laid_out(a, turn_a), laid_out(b, turn_b), bias.clone(), full.clone(), full.clone()
        left, right, row, total, out = fence(operands, at_end)
        assert torch.equal(matmul.mm(left, right, out=out), a @ b)
        assert torch.equal(matmul.addmm(row, left, right), a @ b + bias)
        assert torch.equal(matmul.addmm_in_place(total, left, right), a @ b + full)
    assert launches.call_count == 24


@pytest.mark.parametrize("draw", [torch.randn, torch.rand])
@pytest.mark.parametrize("depth", [200, 300, 520, 5000])
def test_its_error_is_within_twice_eagers_and_the_same_on_any_threads(draw, depth, launches):
    a, b, before = draw(130, depth), draw(depth, 200), torch.get_num_threads()
    found = []
    for threads in (3, 1, before):
        torch.set_num_threads(threads)
        found.append(matmul.mm(a, b))
    error = lambda x: (x - a.double() @ b.double()).norm()
    assert error(found[0]) <= 2 * error(a @ b) and launches.call_count == 3
    assert torch.equal(found[0], found[1])


def test_what_the_kernel_cannot_take_goes_to_the_library(launches):
    a, b = torch.randn(128, 256), torch.randn(256, 256)
    for left, right in (a[:, ::2], b[:128]), (a[:8], b), (torch._neg_view(a), b):
        assert torch.equal(matmul.mm(left, right), left @ right)
    assert torch.equal(matmul.addmm(a[:, :1], a, b), torch.addmm(a[:, :1], a, b))
    assert launches.call_count == 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_compiled_model_trains_through_it(dynamic, launches):
    model = torch.nn.Sequential(torch.nn.Linear(130, 200), torch.nn.GELU(), torch.nn.Linear(200, 70))
    x = torch.randn(2, 50, 130, requires_grad=True)
    with compiling_for(replace(HOST, outruns_blas=True)):
        compiled = torch.compile(model, backend="fxfuse", options=STRICT, dynamic=dynamic)
        assert_same(observe(compiled, (x,)), observe(model, (x,)), scaled=1e-5)
    assert launches.call_count == 6
