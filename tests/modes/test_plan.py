from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from fxfuse._compat import modes as compat
from fxfuse.modes import Descriptor, Plan
from tests.modes.test_properties import KERNELS
from tests.support.agree import watching

R = torch.randn


@pytest.mark.parametrize("k", [3, 16], ids=["fused", "matmul"])
def test_it_is_compiled_from_descriptors_and_then_never_traces(k, device):
    with watching() as built:
        plan = Plan.contract(
            Descriptor((4, k), (1, 4), modes="ik", device=device, requires_grad=True),
            Descriptor((k, 5), modes="kj", device=device),
            "ji",
            c=Descriptor((4,), modes="i", device=device),
            options=KERNELS,
        )
    assert built.kernels if k == 3 else "mm" in str(built.eager_calls)
    assert plan.output[:4] == ((5, 4), (4, 1), torch.float32, ("j", "i"))
    with mock.patch.object(compat, "trace", side_effect=AssertionError("traced")), watching() as later:
        for alpha, beta in [(1, 1), (2.5, -1), (1, 0), (0, 3), (2, 3)]:
            a, b, c = R(k, 4, device=device).t().requires_grad_(), R(k, 5, device=device), R(4, device=device)
            got, want = plan(a, b, c, alpha=alpha, beta=beta), alpha * (a @ b).t() + beta * c
            assert_close(got, want)
            assert_close(torch.autograd.grad(got.sum(), a), torch.autograd.grad(want.sum(), a))
    assert not later.plans


def test_every_function_has_a_plan():
    x, y = R(3, 4), R(4)
    a, b = Descriptor.of(x, "ij"), Descriptor.of(y, "j")
    assert_close(Plan.reduce(a, "j", "max", c=b)(x, y, beta=2), x.amax(0) + 2 * y)
    assert_close(Plan.permute(a, (1, 0), out_dtype=torch.float64)(x), x.t().double())
    assert_close(Plan.elementwise_binary(a, b, "ji", "min")(x, y), torch.minimum(x, y).t())
    trinary = Plan.elementwise_trinary(a, b, a, "ij", "add", "mul")
    assert_close(trinary(x, y, x, gamma=-1), (x + y) * -x)
    assert repr(trinary).startswith("<Plan elementwise add mul(a: {'i': 3, 'j': 4} torch.float32, b:")


def test_a_stride_that_reaches_no_element_need_not_match(device):
    plan = Plan.permute(Descriptor((3, 1, 4), device=device), (2, 1, 0), options=KERNELS)
    x = R(1, 3, 4, device=device).transpose(0, 1)
    assert_close(plan(x), x.permute(2, 1, 0))


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (R(3, 5), "mode 'j' has extent 5, not 4"),
        (R(4, 3).t(), "mode 'k' has stride 1, not 4"),
        (R(3), r"it has rank 1, for the modes \('k', 'j'\)"),
        (R(3, 4).double(), "it is torch.float64, not torch.float32"),
        (R(3, 4, device="meta"), "it is on meta, not cpu"),
    ],
)
def test_a_tensor_that_does_not_match_is_named(b, message):
    plan = Plan.contract(Descriptor((2, 3), modes="ik"), Descriptor((3, 4), modes="kj"), "ij")
    with pytest.raises(ValueError, match=f"operand b does not match the plan: {message}"):
        plan(R(2, 3), b)
    with pytest.raises(ValueError, match=r"takes 2 tensors \(a, b\), not 1"):
        plan(b)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (Descriptor((2**40, 2**40), modes="ij"), "operand x overflows 64-bit sizes at mode 'j'"),
        (Descriptor((4, 4), (2**61, 1), modes="ij"), "operand x overflows 64-bit sizes at mode 'i'"),
        (Descriptor((4, -1), modes="ij"), "mode 'j' of operand x has extent -1"),
        (Descriptor((4, 2.5), modes="ij"), "mode 'j' of operand x has extent 2.5"),
        (Descriptor((4, 4), (4, -1), modes="ij"), "mode 'j' of operand x has stride -1"),
        (Descriptor((4, 4), (1,), modes="ij"), "operand x has 1 strides for its 2 modes"),
        (Descriptor((4, 4), dtype=float, modes="ij"), "the dtype of operand x"),
    ],
)
def test_a_bad_descriptor_is_named(x, message):
    with pytest.raises(ValueError, match=message):
        Plan.reduce(x, "i")
