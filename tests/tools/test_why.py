import pytest
import torch

import fxfuse
from fxfuse import Float, require, rule, why
from tests.frontend.rewrite.test_engine import Swap


@rule(lambda x: torch.relu(x * 2), numerics="exact")
def relu_first(x: Float):
    require(x.dim() == 1)
    return torch.relu(x) * 2


def across_a_write(x):
    y = x * 2
    x.add_(1)
    return y.relu()


def across_a_break(x):
    y = x * 2
    torch._dynamo.graph_break()
    return y.relu()


def test_it_names_the_lines_where_a_rule_fired_and_changes_nothing():
    def fn(x):
        x.add_(1)
        return (2 * x).relu()

    x = torch.zeros(3)
    answer = why(relu_first, fn, (x,))
    assert len(answer.fired) == 1 and not x.any()
    assert "fired once" in str(answer) and "test_why.py" in str(answer) and "(2 * x).relu()" in str(answer)


@pytest.mark.parametrize(
    ("fn", "x", "clue"),
    [
        (lambda x: (x.sin().relu(), (x * 2.0000001).relu()), torch.ones(3), "2.0000001, not 2"),
        (lambda x: (x + 2).relu(), torch.ones(3), "not the result of mul"),
        (lambda x: (x * 2).relu(), torch.ones(3, 3), "require(x.dim() == 1)"),
        (lambda x: (x * 2).relu(), torch.ones(3).long(), "x is int64[3], which is not Float"),
        (lambda x: x * 2, torch.ones(3), "ends in relu"),
        (across_a_write, torch.ones(3), "add_ comes between"),
        (across_a_break, torch.ones(3), "graph breaks"),
    ],
)
def test_it_gives_the_nearest_miss(fn, x, clue):
    answer = why(relu_first, fn, (x,))
    assert not answer.fired and clue in str(answer), answer


def test_built_in_rules_go_by_name_and_options_count():
    fn, args = lambda x: x.log().exp(), (torch.ones(3),)
    assert "relaxed" in str(why("exp_of_log", fn, args))
    assert why("exp_of_log", fn, args, options={"numerics": "fast"}).fired
    assert "disable" in str(why("square", fn, args, options={"disable": ["square"]}))
    with pytest.raises(ValueError, match="did you mean 'square'"):
        why("sqare", fn, args)


def test_a_pass():
    swap = Swap("swap", torch.abs, torch.relu)
    assert "is_applicable" in str(fxfuse.why(swap, torch.sin, (torch.ones(3),)))
    assert fxfuse.why(swap, lambda x: torch.abs(x), (torch.ones(3),)).fired
