"""`check_rule` on constrained examples, and on programs that the user gives."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxfuse import Pass, check_rule, rule

R = torch.randn


def fold(variance=lambda x: x.abs() + 0.1, gain_of=lambda gain: gain):
    @rule(
        lambda x, w, mean, var, gain: F.batch_norm(F.linear(x, w), mean, var, gain),
        numerics="relaxed",
        examples=lambda t: [
            {"x": t(5, 6), "w": t(4, 6), "mean": t(4), "var": t(4, values=variance), "gain": t(4)}
        ],
    )
    def folded(x, w, mean, var, gain):
        seen.append(var)
        scale = gain_of(gain) * (var + 1e-5).rsqrt()
        return F.linear(x, w * scale[:, None], -mean * scale)

    seen = []
    return folded, seen


def test_a_batch_norm_fold_is_checked_on_positive_variances():
    folded, seen = fold()
    check = check_rule(folded)
    assert check.ok and torch.float32 in check.dtypes, check
    assert all((var > 0).all() for var in seen if type(var) is torch.Tensor)


def test_the_gradients_beside_an_argument_with_none_are_still_compared():
    check = check_rule(fold(gain_of=torch.Tensor.detach)[0])
    assert "the gradient of gain" in str(check.counterexample)


class Retarget(Pass):
    def __init__(self, old, new, numerics="exact"):
        self.old, self.new, self.numerics = old, new, numerics

    def apply(self, graph):
        nodes = graph.find_nodes(op="call_function", target=self.old)
        for node in nodes:
            node.target = self.new
        return bool(nodes)


def rough_gelu(x, approximate="none"):
    return F.gelu(x, approximate="tanh")


def sine_with_a_wrong_slope(x):
    return x.sin().detach() + (x - x.detach())


def test_a_pass_is_held_to_its_class_and_leaves_the_programs_as_they_were():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU())
    programs = [(torch.cos, [R(3)]), (model, [R(5, 6)])]
    # The first bias's gradient is all rounding, which differs by luck.
    programs += [(model, [R(5, 6)]) for _ in range(3)]
    check = check_rule(Retarget(F.gelu, rough_gelu, "relaxed"), programs)
    assert check.ok and check.cases == 4 and check.notes == ["It did not fire in program 0."], check
    assert "in program 1, result 0 at" in repr(check_rule(Retarget(F.gelu, rough_gelu), programs))
    assert model[1].num_batches_tracked == 0 and model[0].weight.grad is None


@pytest.mark.parametrize(
    ("new", "problem"),
    [
        (sine_with_a_wrong_slope, "the gradient of l_x_"),
        (torch.sum, "float32[]"),
        (torch.mm, "pass 'Retarget' failed"),
    ],
)
def test_a_wrong_pass_has_a_counterexample(new, problem):
    check = check_rule(Retarget(torch.sin, new), [(lambda x: torch.sin(x) * 2, [R(9, requires_grad=True)])])
    assert problem in str(check.counterexample)


def test_a_pass_that_writes_to_an_argument_is_caught():
    assert not check_rule(Retarget(torch.sin, torch.sin_), [(lambda x: torch.sin(x) * 2, [R(9)])]).ok


def test_a_pass_needs_programs_in_which_it_fires():
    step = Retarget(torch.sin, torch.cos)
    assert "never fired" in repr(check_rule(step, [(lambda x: x + 1, [R(2)])]))
    with pytest.raises(TypeError, match="programs="):
        check_rule(step)
    with pytest.raises(TypeError, match=r"a pair \(fn, args\)"):
        check_rule(step, [torch.sin])
