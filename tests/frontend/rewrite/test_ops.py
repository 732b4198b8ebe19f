"""Rules that steer fusion: barriers, custom ops and Triton kernels."""

import pytest
import torch

import fxfuse
from fxfuse import Float, check_rule, rule
from tests.frontend.rewrite.support import fired, leaf, meta
from tests.support.agree import assert_agrees


@torch.library.custom_op("fxfuse_tests::softsign", mutates_args=())
def softsign(x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
    return x / (x.abs() + 1) * scale


softsign.register_fake(lambda x, scale=1.0: torch.empty_like(x))


def test_a_barrier_splits_a_kernel_and_fires_once(device):
    @rule(lambda x: x.exp(), numerics="exact")
    def keep_exp(x):
        return fxfuse.barrier(x.exp())

    fn = lambda x: (x + 1).exp().sin() * 2
    assert len(fxfuse.explain(fn, (meta(512, 512),)).kernels) == 1
    report = fxfuse.explain(fn, (meta(512, 512),), options={"rules": [keep_exp]})
    assert report.rewrites == ["keep_exp"] and len(report.kernels) == report.launches == 2
    assert_agrees(fn, (leaf(40),), options={"rules": [keep_exp]})


def test_a_barrier_may_be_written_in_the_model():
    fn = lambda x: fxfuse.barrier(x.t() + 1) * x.t()
    assert fired(fn, leaf(3, 4), aot=True) == []


def test_a_custom_op_is_expanded_into_ops_that_fuse(device):
    @rule(lambda x, scale: softsign(x, scale), numerics="exact")
    def expand(x: Float, scale: fxfuse.Const):
        return x / (x.abs() + 1) * scale

    fn = lambda x: softsign(x * 2, scale=3.0) + softsign(x)
    assert_agrees(fn, (torch.randn(40),), options={"rules": [expand]}, launches=1, exact=True)
    assert check_rule(expand).ok


def test_a_custom_op_with_no_gradient_is_used_only_where_none_is_needed():
    pattern = lambda x: x / (x.abs() + 1)
    collapse = rule(pattern, numerics="exact", name="collapse")(lambda x: softsign(x))
    assert fired(pattern, torch.randn(5), rules=[collapse], aot=True) == ["collapse"]
    assert fired(pattern, leaf(5), rules=[collapse]) == []
    assert "fxfuse_tests::softsign has no gradient" in str(fxfuse.why(collapse, pattern, (leaf(5),)))
    forward_only = rule(pattern, numerics="exact", name="forward", keep_gradient=True)(lambda x: softsign(x))
    assert fired(pattern, leaf(5), rules=[forward_only], aot=True) == ["forward"]


def test_the_backward_of_an_autograd_function_is_never_lost():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, grad: grad)

    pattern = lambda x: (x.round() - x).detach() + x
    rounding = rule(pattern, numerics="reorder", name="rounding")(lambda x: StraightThrough.apply(x))
    assert fired(pattern, leaf(5), rules=[rounding]) == []
    assert "autograd.Function" in str(fxfuse.why(rounding, pattern, (leaf(5),)))


@pytest.fixture
def kernel_rule(device):
    from tests.frontend.rewrite.kernel import add_relu_rule

    return add_relu_rule


def add_relu(x, y):
    return torch.relu(x.t() + y.t()) * 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_replacement_launches_a_triton_kernel(kernel_rule, dynamic):
    launched = []
    calls = [(torch.randn(n, 7).bfloat16(), torch.randn(n, 7).bfloat16()) for n in (30, 50)][: 1 + dynamic]
    options = {"rules": [kernel_rule(launched)]}
    built = assert_agrees(
        add_relu, calls, options=options, exact=True, dynamic=dynamic, eager=["triton_replacement"]
    )
    assert launched == [210, 350][: 1 + dynamic] and len(built.plans) == 1


def test_a_triton_kernel_is_not_used_in_training_or_on_a_plain_cpu(kernel_rule):
    mine, x = kernel_rule([]), torch.randn(3, 4)
    assert "a Triton kernel has no gradient" in str(fxfuse.why(mine, add_relu, (leaf(3, 4), x)))
    assert fired(add_relu, x, x + 1, rules=[mine]) == []
    assert fxfuse.explain(add_relu, (meta(9, 9), meta(9, 9)), options={"rules": [mine]}).rewrites == [
        mine.name
    ]


def test_check_rule_runs_a_triton_kernel_and_finds_a_stray_read(kernel_rule):
    check = check_rule(kernel_rule([]))
    assert check.ok and "not fire in training" in str(check)
    assert "out of bounds" in str(check_rule(kernel_rule([], overrun=1)).counterexample)
