"""What the five functions promise beyond their values."""

import math
import subprocess
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fxfuse import modes
from fxfuse.modes.functions import MOST_PLANS
from tests.modes.test_properties import KERNELS
from tests.support.agree import watching

R = torch.randn


@pytest.fixture(params=["plain", "kernels"])
def path(request):
    """A device and options, for each way to run a plan."""
    if request.param == "plain":
        return "cpu", None
    return request.getfixturevalue("device"), KERNELS


def test_it_is_an_attribute_of_the_package_and_loads_no_compiler_on_a_cpu():
    code = "import fxfuse, sys, torch; fxfuse.modes.permute(torch.ones(2), [0]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch._dynamo", "triton", "fxfuse.compiler"} & set(loaded.split())


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 1), (3, 4)], ids=str)
def test_the_identity_permutation_is_a_copy(shape, path):
    device, options = path
    x = R(shape, device=device)
    y = modes.permute(x, range(len(shape)), options=options)
    assert torch.equal(x, y) and y._base is None and y is not x
    assert not x.numel() or y.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.uint16, torch.float8_e4m3fn], ids=str)
def test_a_permutation_keeps_every_bit(dtype, path):
    device, options = path
    bits = torch.randint(256, (64, 64), dtype=torch.uint8).to(device)
    got = modes.permute(bits.view(dtype), (-1, 0), options=options)
    assert torch.equal(got.t().contiguous().view(torch.uint8), bits)


def test_no_elements_reduce_to_the_identity(path):
    device, options = path
    x = torch.empty(2, 0, device=device)
    for op, identity in {"sum": 0, "prod": 1, "min": math.inf, "max": -math.inf}.items():
        assert modes.reduce(x, "ij", "i", op, options=options).tolist() == [identity] * 2
    assert modes.reduce(x.int(), "ij", "", "max", options=options).item() == -(2**31)
    assert modes.contract(x, "ij", x, "kj", "ik", options=options).tolist() == [[0, 0], [0, 0]]


def test_half_precision_computes_in_float32_unless_told_otherwise(path):
    device, options = path
    big, small = (torch.full((2,), n, dtype=torch.float16, device=device) for n in (6e4, 0.25))
    arguments = big, "i", big, "i", small, "i", "i", "add", "mul"
    assert modes.elementwise_trinary(*arguments, options=options).tolist() == [3e4] * 2
    assert modes.elementwise_trinary(*arguments, compute_dtype=torch.float16, options=options).isinf().all()
    assert modes.contract(big, "i", small, "j", "j", options=options).tolist() == [3e4] * 2
    square = torch.full((16, 16), 256, dtype=torch.float16, device=device)
    assert modes.contract(square, "ik", square, "kj", "ij", alpha=2**-10, options=options).eq(1024).all()
    assert (
        modes.contract(square, "ik", square, "kj", "ij", out_dtype=torch.float32, options=options)
        .eq(2**20)
        .all()
    )


def test_integers_are_exact_and_widen_with_the_output(path):
    device, options = path
    x = torch.full((12, 12), 100, dtype=torch.int8, device=device)
    assert modes.contract(x, "ik", x, "kj", "ij", out_dtype=torch.int32, options=options).eq(120000).all()
    assert modes.permute(x.long(), (1, 0), alpha=-(2**53) - 1, options=options).eq(-100 * (2**53 + 1)).all()
    flags = x.bool()
    assert_close(modes.elementwise_binary(flags, "ij", ~flags, "ij", "ij", alpha=0, options=options), ~flags)


@pytest.mark.parametrize("k", [2, 16], ids=["fused", "matmul"])
@pytest.mark.parametrize("zero", [0, torch.tensor(0.0)], ids=["number", "tensor"])
def test_a_beta_of_zero_keeps_out_the_addend(k, zero, path):
    device, options = path
    a, c = R(3, k, device=device), torch.full((3, 3), math.nan, device=device, requires_grad=True)
    got = modes.contract(a, "ik", a, "jk", "ij", c=c, beta=zero, options=options)
    assert_close(got, a @ a.t())
    assert_close(torch.autograd.grad(got.sum(), c)[0], torch.zeros_like(c))


def test_a_factor_may_be_a_tensor_with_a_gradient(path):
    device, options = path
    a, c = R(3, 12, dtype=torch.float64, device=device), R(3, dtype=torch.float64, device=device)
    factors = [torch.tensor(n, dtype=torch.float64, device=device, requires_grad=True) for n in (1.0, 0.0)]

    def scaled(alpha, beta):
        return modes.contract(
            a, "ik", a, "jk", "ij", alpha=alpha, c=c, c_modes="j", beta=beta, options=options
        )

    assert_close(scaled(*factors), a @ a.t())
    assert torch.autograd.gradcheck(scaled, factors)


def test_second_derivatives_and_transforms(path):
    device, options = path
    a, b = (R(2, 3, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2))
    dot = lambda a, b: modes.contract(a, "ij", b, "ij", "i", alpha=0.5, options=options)
    assert torch.autograd.gradcheck(
        dot, (a, b), check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(dot, (a, b), fast_mode=True)
    assert torch.autograd.gradgradcheck(
        lambda a: modes.reduce(a, "ij", "i", "prod", options=options), a, fast_mode=True
    )
    assert_close(torch.vmap(dot)(a[None], b[None])[0], dot(a, b))
    for how in ("real", "symbolic"):
        assert_close(make_fx(dot, tracing_mode=how)(a, b)(b, b), dot(b, b))


def test_the_callers_modes_do_not_reach_the_plan(path):
    device, options = path
    modes.cache_clear()
    a = R(12, 12, device=device, requires_grad=True)
    square = lambda a: modes.contract(a, "ik", a, "kj", "ij", options=options)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        inferred = square(a)
    assert_close(inferred, a @ a)
    got = checkpoint(square, a, use_reentrant=False)
    assert_close(torch.autograd.grad(got.sum(), a), torch.autograd.grad((a @ a).sum(), a))


def test_only_what_the_gradient_reads_is_saved_and_the_result_may_be_written_to(path):
    device, options = path
    leaf = R(3, 1, 4, device=device, requires_grad=True)
    x = leaf * 1
    y = modes.reduce(x, "iuj", "ui", options=options)
    x.zero_()
    y.mul_(2).sum().backward()
    assert_close(leaf.grad, torch.full_like(leaf, 2))


def test_a_lazily_negated_operand(path):
    device, options = path
    x = torch._neg_view(R(3, 4, device=device))
    assert_close(modes.permute(x, (1, 0), options=options), x.t())


def test_new_values_factors_and_offsets_reuse_the_plan(device):
    modes.cache_clear()
    with watching() as built:
        for alpha in (2, -0.5, 0, 1e-3):
            x = R(3, 8, device=device)
            assert_close(modes.reduce(x, ["i", "j"], ["i"], alpha=alpha, options=KERNELS), alpha * x.sum(1))
    assert len(built.plans) == 1 and modes.cache_info().currsize == 1
    x = R(25, device=device)[1:].view(3, 8)
    assert_close(modes.reduce(x, ["i", "j"], ["i"], alpha=2, options=KERNELS), 2 * x.sum(1))
    assert modes.cache_info().currsize == 1


def test_the_cache_is_bounded():
    for size in range(MOST_PLANS + 10):
        modes.permute(torch.empty(size), (0,))
    assert modes.cache_info().currsize == MOST_PLANS


A, B = torch.ones(2, 3), torch.ones(3, 4)
HUGE = torch.ones(()).expand(2**31)
BAD = [
    (lambda: modes.contract(A, "ikl", B, "kj", "ij"), r"operand a has rank 2 .* 3 modes \('i', 'k', 'l'\)"),
    (
        lambda: modes.contract(A, "ik", B, "jk", "ij"),
        "mode 'k' has extent 4 in operand b, but 3 in operand a",
    ),
    (lambda: modes.contract(A, "ik", B[:1], "kj", "ij"), "mode 'k' has extent 1 in operand b"),
    (lambda: modes.reduce(A, "ii", "i"), "mode 'i' has extent 3 in operand x, but 2 in operand x"),
    (lambda: modes.contract(A, "ik", B, "kj", "iz"), "the output's mode 'z' is in no operand"),
    (lambda: modes.reduce(A, (0, 1), (1, 1)), "the output repeats mode 1"),
    (lambda: modes.elementwise_binary(A, "ik", B, "kj", "ij"), "mode 'k' of operand a is not in the output"),
    (
        lambda: modes.reduce(A, "ij", "i", c=B[:, 0], c_modes="j"),
        "mode 'j' of operand c is not in the output",
    ),
    (lambda: modes.contract(A, "ik", B, "kj", "ij", c=A), "mode 'j' has extent 3 in operand c"),
    (lambda: modes.permute(A, (0, -2)), "not a permutation: they repeat axis 0 of operand x"),
    (lambda: modes.permute(A, (1,)), "not a permutation: they leave out axis 0"),
    (lambda: modes.permute(A, (0, 2)), "not a permutation: operand x of rank 2 has no axis 2"),
    (lambda: modes.permute(A, "ji"), "has no axis 'j'"),
    (lambda: modes.contract(HUGE, "i", HUGE, "j", "ij"), "the output overflows 64-bit sizes at mode 'j'"),
    (lambda: modes.reduce(A, "i,", "i"), "mode ',' of operand x is not a letter"),
    (lambda: modes.reduce(A, (0, 1.5), ()), "mode 1.5 of operand x is neither"),
    (lambda: modes.reduce(A, {"i", "j"}, "i"), "the modes of operand x must be a string or a sequence"),
    (lambda: modes.reduce(A, "ij", "i", "mean"), "unknown op 'mean'. Valid: add"),
    (lambda: modes.reduce(A.cfloat(), "ij", "i", "max"), "op 'max' needs real numbers"),
    (lambda: modes.reduce(A, "ij", "i", beta=2), "beta is given, but not the operand"),
    (lambda: modes.reduce(A.int(), "ij", "i", alpha=0.5), "alpha=0.5 is not a value of torch.int32"),
    (lambda: modes.reduce(A, "ij", "i", alpha=A), "alpha must be a scalar"),
    (lambda: modes.reduce(A, "ij", "i", compute_dtype=torch.int32), "cannot hold operand x"),
    (lambda: modes.reduce(A, "ij", "i", out_dtype="half"), "out_dtype must be a torch.dtype"),
    (lambda: modes.reduce(A.to_sparse(), "ij", "i"), "operand x is sparse"),
    (
        lambda: modes.contract(A, "ik", B.to("meta"), "kj", "ij"),
        "operand b is on meta, but operand a is on cpu",
    ),
    (lambda: modes.permute(A, (1, 0), options={"interpet": True}), "did you mean 'interpret'"),
]


@pytest.mark.parametrize(("call", "message"), BAD, ids=[message for _, message in BAD])
def test_an_error_names_the_operand_and_the_mode(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_arguments_of_the_wrong_type():
    with pytest.raises(TypeError, match="operand b must be a tensor, not float"):
        modes.contract(A, "ij", 2.0, "", "ij")
    with pytest.raises(TypeError, match="alpha must be a number or a 0-d tensor, not str"):
        modes.permute(A, (1, 0), alpha="2")
