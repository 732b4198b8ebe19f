import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from fxfuse.tools.compare.judge import Judge
from fxfuse.tools.compare.subject import Subject
from fxfuse.tools.isolation import preserved
from tests.tools.backends import randn


def verdict(fn, other, *args, backward=False):
    with torch.set_grad_enabled(backward), preserved(fn, args) as isolated:
        subject = Subject(fn, *isolated, backward)
        return Judge(subject).judge(subject.observe(other), other)


def poke(x, value):
    x = x.clone()
    x.view(-1)[17] = value
    return x


def norm(x):
    h = x - x.mean(-1, keepdim=True)
    return h * (h * h).mean(-1, keepdim=True).rsqrt()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_another_rounding_is_correct_and_two_percent_is_not(dtype):
    x = randn(64, 300, dtype=dtype)
    fused = lambda x: F.layer_norm(x.double(), (300,), eps=0).to(dtype)
    found = verdict(norm, fused, x)
    assert found.correct and found.detail == "close" and found.output_error < torch.finfo(dtype).eps
    assert not verdict(norm, lambda x: fused(x) * 1.02, x).correct


def test_the_error_is_against_float64_through_the_programs_own_casts():
    fn = lambda x: (x.bfloat16() * 3.3).to(torch.float32)
    x = randn(1000)
    expected = (fn(x) - x.double() * 3.3).norm() / (x.double() * 3.3).norm()
    found = verdict(fn, fn, x)
    assert found.detail == "same bits" and found.output_error == pytest.approx(expected.item())
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (lambda x: poke(x * 2, 0.0), "has an error of"),
        (lambda x: x * 2 + 1e-3, "has an error of"),
        (lambda x: poke(x * 2, math.nan), "NaN"),
        (lambda x: poke(x * 2, math.inf), "infinity"),
        (lambda x: (x * 2).double(), "is float64"),
        (lambda x: (x * 2)[None], "is float32[1, 500, 500]"),
        (lambda x: x.mul_(2), "args[0]"),
        (lambda x: None, "missing"),
    ],
)
def test_a_fault_is_named(other, said):
    found = verdict(lambda x: x * 2, other, randn(500, 500))
    assert not found.correct and said in found.detail


def test_nan_and_infinity_must_be_where_eagers_are():
    x = poke(randn(100), 0.0)
    assert verdict(torch.log, lambda x: x.double().log().float(), x).correct
    assert not verdict(torch.log, lambda x: x.log().nan_to_num(), x).correct


def test_avoiding_an_overflow_that_eager_has_is_correct():
    x = torch.full((100,), 300.0, dtype=torch.float16)
    assert verdict(lambda x: x * x / x, lambda x: x.clone(), x).correct


def test_a_missing_write_is_wrong():
    def step(x, state):
        state["total"].add_(x)
        return x + 1

    found = verdict(step, lambda x, state: x + 1, randn(8), {"total": torch.zeros(8)})
    assert not found.correct and "args[1]['total']" in found.detail


def test_integers_scalars_and_objects_are_compared():
    @dataclasses.dataclass
    class Output:
        best: torch.Tensor
        count: int

    fn = lambda x, shift=0, count=3: Output(x.argmax(-1) + shift, count)
    assert verdict(fn, fn, randn(4, 9)).correct
    assert "output.best" in verdict(fn, lambda x: fn(x, shift=1), randn(4, 9)).detail
    assert "output.count is 4, not 3" in verdict(fn, lambda x: fn(x, count=4), randn(4, 9)).detail


@pytest.mark.parametrize("fault", [lambda y: y.detach() + 0 * y, lambda y: y + (y - y.detach()) * 0.01])
def test_a_wrong_gradient_of_a_right_output_is_found(fault):
    x = randn(8, 16, requires_grad=True)
    assert verdict(norm, norm, x, backward=True).gradient_error < 1e-6
    found = verdict(norm, lambda x: fault(norm(x)), x, backward=True)
    assert not found.correct and found.detail.startswith("gradient of args[0]")


def test_a_gradient_that_is_only_rounding_noise_is_not_held_against_an_arm():
    fn = lambda x, bias: F.batch_norm(x + bias, None, None, training=True)
    other = lambda x, bias: norm((x + bias).t()).t() * (1 + 1e-5 / x.detach().var(0, correction=0)).rsqrt()
    found = verdict(fn, other, randn(256, 8), randn(8, requires_grad=True), backward=True)
    assert found.correct


def test_a_step_that_falls_the_other_way_within_an_ulp_is_correct():
    x = poke(randn(100), 0.3)
    assert verdict(lambda x: (x >= x.new_tensor(0.3)) * x, lambda x: (x > 0.3) * x, x).correct
    assert not verdict(lambda x: (x >= x.new_tensor(0.3)) * x, lambda x: (x > 0.6) * x, x).correct


def test_an_op_with_no_float64_form_is_judged_against_eager_alone():
    def fn(x):
        assert x.dtype == torch.float32
        return x.exp()

    found = verdict(fn, lambda x: x.double().exp().float(), randn(100))
    assert found.correct and found.output_error is None
    assert "differs from eager" in verdict(fn, lambda x: x.exp() * 1.001, randn(100)).detail


def dropout(x, p=0.3):
    return x * (torch.rand(x.shape[::-1]).t() > p) / (1 - p)


FROZEN = torch.rand(64, 64, generator=torch.Generator().manual_seed(0)) > 0.3


@pytest.mark.parametrize(
    ("other", "detail"),
    [
        (lambda x: (F.dropout(x, 0.3), x + 1), "same bits"),
        (lambda x: (dropout(x), x + 1), "same distribution"),
        (lambda x: (dropout(x, 0.4), x + 1), "output[0] has another distribution"),
        (lambda x: (x * 1, x + 1), "output[0] has another distribution"),
        (lambda x: (dropout(x) * 0.7, x + 1), "output[0] has another distribution"),
        (lambda x: (dropout(x.t()), x + 1), "output[0] has another distribution"),
        (lambda x: (x * FROZEN / 0.7, x + 1), "output[0] has another distribution"),
        (lambda x: (dropout(x), x + 1.001), "output[1] has an error"),
    ],
)
def test_a_random_program_may_have_its_own_stream_but_not_its_own_distribution(other, detail):
    found = verdict(lambda x: (F.dropout(x, 0.3), x + 1), other, randn(64, 64))
    assert found.detail.startswith(detail) and found.correct == detail.startswith("same")
