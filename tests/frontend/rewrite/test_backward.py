"""Rules whose patterns name a backward op."""

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse import Float, check_rule, rule
from fxfuse.runtime.graph_cache import GraphCacheEntry
from tests.frontend.rewrite.support import leaf
from tests.support.agree import assert_agrees

aten = torch.ops.aten
READ = GraphCacheEntry.read


@rule(lambda g, y: aten.threshold_backward(g, y, 0), numerics="exact")
def select(g: Float, y: Float):
    return g.masked_fill(y <= 0, 0)


def scaled_gelu_gradient(factor):
    """Wrong on purpose, so that the gradient shows whether it fired."""
    return rule(lambda g, x: aten.gelu_backward(g, x), numerics="exact", name="scaled")(
        lambda g, x: g * factor
    )


def agrees(fn, calls, step, **keywords):
    options = {"rules": [step]}
    assert step.name in fxfuse.explain(fn, calls[0], backward=True, options=options).rewrites
    return assert_agrees(fn, calls, options=options, **keywords)


@pytest.mark.parametrize("options", [{}, {"fuse": False}])
def test_it_fires_in_the_backward_alone_and_a_changed_rule_gets_no_stale_graph(options, device, monkeypatch):
    monkeypatch.setattr(GraphCacheEntry, "read", READ)
    for factor in (2, 3):
        x, chosen = torch.randn(9, device=device, requires_grad=True), [scaled_gelu_gradient(factor)]
        options = options | {"rules": chosen, "on_error": "raise"}
        y = torch.compile(lambda x: F.gelu(x), backend="fxfuse", options=options)(x)
        torch.testing.assert_close(y, F.gelu(x))
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [factor] * 9


def test_a_replacement_is_fused_with_dynamic_sizes(device):
    calls = [[torch.randn(n, 5, device=device, requires_grad=True)] for n in (3, 4)]
    built = agrees(lambda x: (x * 2).relu().t() * 3, calls, select, dynamic=True, exact=True, launches=2)
    assert "masked_fill" in built.kernels[1].ops


def test_a_pattern_may_reach_into_the_forward_and_write_to_its_own_tensors(device):
    @rule(lambda g, x: aten.tanh_backward(g, x.tanh()), numerics="reorder")
    def by_cosh(g, x):
        slope = torch.empty_like(x)
        slope[:2], slope[2:] = x[:2].cosh(), x[2:].cosh()
        return g / slope.pow_(2) * torch.tensor(1.0, device=x.device)

    x = torch.randn(5, 3, device=device, requires_grad=True)
    agrees(lambda x: x.tanh() * 2, [[x]], by_cosh, eager=["lift_fresh_copy"])


def test_several_results_may_be_parts_of_one_tensor(device):
    def gradients(g, x, shape, mean, rstd, w, b, mask):
        _, dw, db = aten.native_layer_norm_backward(g, x, shape, mean, rstd, w, b, mask)
        return dw, db

    @rule(gradients, numerics="reorder")
    def one_sum(g, x, shape, mean, rstd, w, b, mask):
        return torch.stack([g * (x - mean) * rstd, g]).sum(1).unbind()

    fn = lambda x, w, b: F.layer_norm(x, [6], w.t().flatten(), (b * 2).view(6))
    args = [torch.randn(shape, device=device, requires_grad=True) for shape in ((4, 6), (2, 3), (3, 2))]
    agrees(fn, [args], one_sum)


def test_unused_outputs_still_get_no_gradient():
    fn = lambda a, b: (a.relu() * 2, b.relu() * 2)
    a, b = leaf(4), leaf(4)
    torch.compile(fn, backend="fxfuse", options={"rules": [select], "on_error": "raise"})(a, b)[
        0
    ].sum().backward()
    assert b.grad is None and torch.equal(a.grad, (a > 0) * 2.0)


def test_a_custom_op_in_a_backward_is_expanded(device):
    double = torch.library.custom_op(
        "fxfuse_tests::doubled", lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    double.register_fake(lambda x: torch.empty_like(x))
    double.register_autograd(lambda ctx, grad: double(grad))
    expand = rule(lambda x: double(x), numerics="exact", name="expand", keep_gradient=True)(lambda x: x + x)
    args = [torch.randn(5, device=device, requires_grad=True)]
    report = fxfuse.explain(lambda x: double(x).sin(), args, backward=True, options={"rules": [expand]})
    assert report.rewrites == ["expand"] * 2
    assert "backward" not in [call.graph for call in report.eager_calls]


def test_why_looks_in_the_backward():
    assert len(fxfuse.why(select, lambda x: x.relu().sin(), (leaf(3),)).fired) == 1
    assert "its `threshold` is 0.5, not 0" in repr(
        fxfuse.why(select, lambda x: F.threshold(x, 0.5, 0), (leaf(3),))
    )
    assert "only if gradients are on" in repr(fxfuse.why(select, lambda x: x.relu(), (torch.ones(3),)))


def test_check_rule_holds_it_to_its_class():
    by_product = lambda numerics: rule(select.patterns[0].function, numerics=numerics)(
        lambda g, y: g * (y > 0)
    )
    assert check_rule(by_product("relaxed")).ok
    assert "where eager has" in str(check_rule(by_product("exact")).counterexample)
