"""Patterns that return several values."""

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse import Float, check_rule, require, rule
from fxfuse.errors import RuleWarning, VerifyError
from tests.frontend.rewrite.support import fired, leaf, rewritten
from tests.support.agree import assert_agrees

R = torch.randn
siblings = lambda x, a, b: (F.linear(x, a), F.linear(x, b))
sin_and_cos = lambda x: (x.sin(), x.cos())


@rule(siblings, numerics="reorder")
def merge(x: Float, a: Float, b: Float):
    require(a.dim() == b.dim() == 2)
    return F.linear(x, torch.cat([a, b])).split([len(a), len(b)], -1)


MERGING = {"rules": [merge], "exact": False}


def weights(count, make=leaf):
    return [make(2, 4, 8), *(make(8, 8) for _ in range(count))]


def test_values_are_matched_wherever_they_stand():
    def fn(x, a, b, c):
        q = F.linear(x, a).tanh()
        late = (b * 2).t()  # this must move up, past the first result's user
        return q * F.linear(x, late) + F.linear(q, c) + F.linear(x, c)

    result = rewritten(fn, *weights(3), **MERGING, aot=True)
    assert result.fired == ["merge"] * 2 and result.code.count("nn.linear(") == 2


def test_returned_results_get_memory_and_strides_of_their_own():
    assert fired(siblings, *weights(2), **MERGING) == ["merge"]

    def writes(x, a, b):
        first, second = siblings(x, a, b)
        first[0] = 1
        return first * second

    assert fired(writes, *weights(2), **MERGING) == ["merge"]


@pytest.mark.parametrize(
    ("use", "copies"),
    [
        (lambda y: y.view(2, 4, 2, 4).transpose(1, 2).softmax(-1), 0),
        (lambda y: y.reshape(-1) * 2, 0),
        (lambda y: y.view(-1) * 2, 1),
        (lambda y: F.dropout(y, 0.5), 1),
        (lambda y: y.contiguous(), 1),
    ],
)
def test_parts_of_one_tensor_are_copied_apart_only_if_a_user_could_tell(use, copies):
    result = rewritten(lambda x, a, b: (use(F.linear(x, a)), F.linear(x, b).sin()), *weights(2), **MERGING)
    assert result.fired == ["merge"] and result.code.count(".clone(") == copies


def after_a_write(x, a, b):
    first = F.linear(x, a)
    b.mul_(2)
    return first + F.linear(x, b)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, a, b: F.linear(x, F.linear(x, a).view(8, 8)), "is computed from"),
        (lambda x, a, b: F.linear(x, a).sin() + F.linear(x, F.dropout(b)), "draws random numbers"),
        (
            lambda x, a, b: F.linear(x, a) + F.linear(x + 1, b),
            "no other linear could be the pattern's result 1",
        ),
        (after_a_write, "comes between"),
    ],
)
def test_why_tells_what_keeps_them_apart(fn, reason):
    assert fired(fn, *weights(2, R), **MERGING) == []
    assert reason in repr(fxfuse.why(merge, fn, weights(2, R)))


@pytest.mark.parametrize("keep_gradient", [False, True])
def test_one_result_may_feed_another(keep_gradient):
    @rule(lambda x, y: (h := x + y, h.relu()), numerics="exact", keep_gradient=keep_gradient)
    def both(x, y):
        return (h := y + x), F.threshold(h, 0, 0)

    def fn(x, y):
        h = x + y
        return h.sin() * h.relu(), h.detach()

    assert fired(fn, leaf(9), leaf(9), rules=[both], aot=True) == ["both"]


def test_an_op_with_several_results_is_unpacked():
    def statistics(x):
        variance, mean = torch.var_mean(x, 1)
        return variance, mean

    apart = rule(statistics, numerics="relaxed", name="apart")(lambda x: (x.var(1), x.mean(1)))
    options = {"rules": [apart], "numerics": "fast", "exact": False}
    assert fired(lambda x: torch.div(*torch.var_mean(x, dim=1)), leaf(3, 9), **options) == ["apart"]
    assert check_rule(apart).ok


def test_many_siblings_are_not_taken_for_a_runaway():
    fn = lambda x, *ws: sum(F.linear(x, w) for w in ws)
    assert fired(fn, *weights(9, R), **MERGING, disable=["integer_plus_zero"]) == ["merge"] * 8


def test_a_replacement_must_give_as_many_results():
    short = rule(sin_and_cos, numerics="exact", name="short")(lambda x: x.sin())
    with pytest.warns(RuleWarning, match="a tuple of 2 tensors"):
        assert fxfuse.explain(sin_and_cos, (R(3),), options={"rules": [short]}).rewrites == []


def test_check_rule_and_verify_hold_each_result():
    wrong = rule(sin_and_cos, numerics="exact", name="wrong")(lambda x: (x.sin(), -x.cos()))
    assert "result 1 at" in str(check_rule(wrong).counterexample)
    with pytest.raises(Exception, match=f"{VerifyError.__name__}.*result 1 at"):
        fired(sin_and_cos, R(5), rules=[wrong], verify=True)
    assert fired(siblings, *weights(2), **MERGING, verify=True) == ["merge"]


def test_merged_results_reach_kernels_with_dynamic_sizes(device):
    fn = lambda x, a, b: F.silu(F.linear(x, a)) * F.linear(x, b)
    calls = [[x.to(device).requires_grad_() for x in (R(rows, 8), R(6, 8), R(6, 8))] for rows in (5, 7)]
    assert_agrees(fn, calls, options={"rules": [merge]}, eager=["mm"], dynamic=True)
    report = fxfuse.explain(fn, calls[0], options={"rules": [merge], "fusion_threshold": 1})
    assert [call.op for call in report.eager_calls] == ["aten.mm.default"]


def test_a_triton_kernel_may_give_several_results(device):
    from tests.frontend.rewrite.kernel import sum_and_difference

    fn = lambda x, y: (x + y).sin() * (x - y)
    args = R(40, device=device), R(40, device=device)
    options = {"rules": [sum_and_difference]}
    assert assert_agrees(fn, args, options=options, eager=["triton_replacement"]).eager_calls
