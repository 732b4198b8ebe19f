"""`pad_matmul`: cuBLAS gets aligned rows, and the caller eager's strides."""

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.frontend.rules import padding
from tests.frontend.rewrite.support import LIKE_CUDA, leaf, meta, rewritten
from tests.support.agree import assert_agrees
from tests.support.devices import computing_as_cuda

HALF = torch.bfloat16


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(padding, "SLOWDOWN", 1e12)


def loss(x, weight, target):
    return F.cross_entropy(F.linear(x, weight).float(), target)


def test_a_vocabulary_is_padded_with_no_copy_of_the_logits():
    weight = meta(50257, 768, grad=True)
    args = meta(8192, 768, grad=True), weight, meta(8192, dtype=torch.int64)
    padded, plain = (
        fxfuse.explain(loss, args, backward=True, options={"disable": off}) for off in ([], ["pad_matmul"])
    )
    assert padded.rewrites == ["pad_matmul"]
    assert padded.bytes_moved - plain.bytes_moved < 4.1 * weight.nbytes  # it is padded, and its gradient cut
    assert padded.peak_bytes - plain.peak_bytes < 1.1 * weight.nbytes


def test_a_matmul_that_is_bound_by_memory_is_left_alone():
    assert fxfuse.explain(F.linear, (meta(16, 768), meta(50257, 768))).rewrites == []


def test_each_spelling_keeps_its_values_and_strides(any_size):
    fn = lambda x, w, b: (
        F.linear(x, w, b),
        x @ w.t(),
        torch.addmm(b, x[0], w.t()),
        x.float() @ w.float().t(),
    )
    args = leaf(2, 5, 13, dtype=HALF), leaf(11, 13, dtype=HALF), leaf(11, dtype=HALF)
    result = rewritten(fn, *args, exact=False, tolerance={"scaled": 1e-2}, target=LIKE_CUDA)
    assert result.fired.count("pad_matmul") == 3


def test_kernels_write_the_padded_gradient_over_the_logits(any_size, device):
    x, weight = (torch.randn(rows, 16, dtype=HALF, device=device, requires_grad=True) for rows in (6, 75))
    with computing_as_cuda():
        args = x, weight, torch.tensor([0, 74, 3, 9, 70, 1], device=device)
        built = assert_agrees(loss, args, eager=["mm"], scaled=1e-2)
    assert any(each.nbytes == 6 * 80 * 2 and each.reuses for each in built.plans[1].program.storages.values())
