import operator
from unittest import mock

import pytest
import torch

import fxfuse
from fxfuse import Pass, require, rule
from fxfuse.errors import RuleWarning, VerifyError
from fxfuse.frontend.rewrite import engine
from fxfuse.frontend.rewrite.guards import Miss
from tests.frontend.rewrite.support import LIKE_CUDA, fired, leaf, rewritten
from tests.frontend.rewrite.test_match import relu_twice


def nested(x):
    for _ in range(150):
        x = x.relu()
    return x


def test_rules_run_to_a_fixed_point():
    assert fired(nested, torch.randn(3), rules=[relu_twice]) == ["relu_twice"] * 149
    assert fired(lambda x: (x.relu() * 1).relu(), leaf(3), rules=[relu_twice]) == [
        "neutral_operand",
        "relu_twice",
    ]


def test_a_rule_may_recurse_on_a_smaller_constant():
    @rule(lambda x, n: x**n, numerics="exact")
    def unroll(x: fxfuse.Int, n: int):
        require(n > 2)
        return x * x ** (n - 1)

    assert fired(lambda x: x**5, torch.arange(5), rules=[unroll]) == ["unroll"] * 3 + ["square"]


def test_higher_priority_runs_first_and_the_users_rules_before_built_in_ones():
    def named(name, priority):
        return rule(lambda x: x**2, numerics="exact", name=name, priority=priority)(lambda x: x * x)

    x, fn = torch.randn(3), lambda x: x**2
    assert fired(fn, x, rules=[named("low", 1), named("high", 2)]) == ["high"]
    assert fired(fn, x, rules=[named("mine", 0)]) == ["mine"]
    assert fired(fn, x, rules=[named("last", -1)]) == ["square"]


def test_disable_and_max_rewrites():
    x, fn = leaf(3), lambda x: (x**2 / 4) ** 2
    everything = fired(fn, x)
    assert sorted(everything) == ["divide_by_power_of_two", "square", "square"]
    assert fired(fn, x, disable=["square"]) == ["divide_by_power_of_two"]
    assert [fired(fn, x, max_rewrites=n) for n in range(4)] == [everything[:n] for n in range(4)]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"disable": ["sqaure"]}, "did you mean 'square'"), ({"rules": [abs]}, "decorated with @rule")],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(Exception, match=message):
        fxfuse.explain(torch.sin, (torch.ones(2),), options=options)


def test_rules_that_undo_each_other_are_stopped_and_named():
    there = rule(lambda x: x * 2, numerics="exact", name="there")(lambda x: x + x)
    back = rule(lambda x: x + x, numerics="exact", name="back")(lambda x: x * 2)
    with pytest.warns(RuleWarning, match="'back', 'there'"):
        names = fired(lambda x: (x * 2).relu().relu(), torch.randn(3), rules=[there, back, relu_twice])
    assert names == ["there", "back", "relu_twice"]


@pytest.mark.filterwarnings("error::fxfuse.errors.RuleWarning")
def test_a_rule_that_fires_alike_at_several_nodes_of_a_replacement_is_no_circle():
    casts = rule(lambda x: x * 2, numerics="exact", name="casts")(lambda x: x.float().float() + x.float())
    assert fired(lambda x: x * 2, torch.randn(3), rules=[casts]) == ["casts"] + ["idle_cast"] * 3


def test_rules_that_grow_the_graph_for_ever_are_stopped():
    sine = rule(lambda x: x.abs(), numerics="exact", name="first")(lambda x: x.neg().sign() * x.neg())
    cosine = rule(lambda x: x.sign() * x, numerics="exact", name="second")(lambda x: x.neg().abs())
    with pytest.warns(RuleWarning, match="'first', 'second'"):
        fired(torch.abs, torch.randn(3), rules=[sine, cosine], disable=["double_negation"])


class Swap(Pass):
    """Turns one function into another, at one node for each call."""

    def __init__(self, name, old, new, priority=0):
        self.name, self.old, self.new, self.priority = name, old, new, priority

    def is_applicable(self, graph):
        return bool(graph.find_nodes(op="call_function", target=self.old))

    def apply(self, graph):
        node = graph.find_nodes(op="call_function", target=self.old)[0]
        with graph.inserting_after(node):
            node.replace_all_uses_with(graph.call_function(self.new, node.args))
        graph.erase_node(node)
        return True


def test_rules_see_the_nodes_that_a_pass_made():
    to_relu = Swap("to_relu", torch.abs, torch.relu, priority=1)
    names = fired(lambda x: torch.abs(torch.abs(x)), torch.rand(3), rules=[relu_twice, to_relu], verify=True)
    assert names == ["to_relu", "to_relu", "relu_twice"]


def test_passes_that_undo_each_other_are_stopped_and_named():
    passes = [Swap("there", torch.abs, torch.relu), Swap("back", torch.relu, torch.abs)]
    with pytest.warns(RuleWarning, match="'back', 'there'"):
        assert len(fired(lambda x: torch.abs(x), torch.rand(3), rules=passes)) < 5


def test_a_pass_that_always_claims_a_change_is_stopped_and_one_that_raises_is_named():
    class Restless(Pass):
        def apply(self, graph):
            return True

    class Broken(Pass):
        def apply(self, graph):
            raise KeyError("oops")

    with pytest.warns(RuleWarning, match="Restless"):
        assert "square" in fired(lambda x: x**2, leaf(3), rules=[Restless])
    with pytest.raises(Exception, match=r"pass 'Broken' failed.*oops"):
        fired(lambda x: x**2, leaf(3), rules=[Broken()])


def verified(fn, args, *rules):
    with pytest.raises(Exception) as caught:
        torch.compile(fn, backend="fxfuse", options={"verify": True, "rules": rules})(*args)
    error = getattr(caught.value, "inner_exception", caught.value)
    assert isinstance(error, VerifyError)
    return error


def test_verify_names_the_first_rule_that_differs_and_leaves_the_arguments_alone():
    thirds = rule(lambda x: x / 3, numerics="exact", name="thirds")(lambda x: x * (1 / 3))

    def fn(x):
        x.add_(1)
        return (x.relu().relu_() ** 2 / 3).sum()

    x = torch.randn(100)
    before = x.clone()
    error = verified(fn, [x], relu_twice, thirds)
    assert error.culprit == "thirds" and "** 2 / 3" in str(error) and torch.equal(x, before)


def test_verify_finds_a_wrong_gradient_and_a_wrong_pass():
    kink = rule(lambda x: x.relu(), numerics="exact", name="kink")(lambda x: x.where(x >= 0, 0))
    assert "gradient" in str(verified(torch.relu, [torch.zeros(3, requires_grad=True)], kink))
    wrong = Swap("wrong", operator.add, operator.sub)
    assert verified(lambda x: x + 1, [torch.randn(3)], wrong).culprit == "wrong"


def test_verify_passes_right_rules_and_keeps_the_random_stream():
    def fn(x, w, b):
        y = (torch.rand_like(x) + x).relu_().relu()
        y.sin()
        return (y**2 / 2) @ w + b

    args = leaf(5, 4), leaf(4, 3), leaf(3)
    result = rewritten(
        fn, *args, rules=[relu_twice], verify=True, exact=False, dynamic=True, target=LIKE_CUDA
    )
    assert {"relu_twice", "square", "bias_into_addmm"} <= set(result.fired)


@pytest.mark.parametrize("options", [{}, {"fuse": False}])
def test_a_changed_rule_is_never_served_from_a_cache(options):
    fn, x = lambda x: x.sin() + 1, leaf(3)
    for factor in (2.0, 3.0):
        scaled = rule(lambda x: x.sin(), numerics="exact", name="scaled")(lambda x, k=factor: x.cos() * k)
        got = torch.compile(fn, backend="fxfuse", options={"rules": [scaled], **options})(x)
        torch.testing.assert_close(got, x.cos() * factor + 1)
        torch.testing.assert_close(torch.autograd.grad(got.sum(), x)[0], -x.sin() * factor)


def joined_before_a_write(x):
    y = x * 2
    return torch.cat(y.chunk(2)), y.mul_(-2)


def test_matched_calls_are_tried_although_their_operands_are_written_later():
    assert "cat_of_split" in fired(joined_before_a_write, leaf(4, 3))


def test_a_trial_that_raises_leaves_no_replacement_in_the_graph(monkeypatch):
    monkeypatch.setattr(engine, "first_error", mock.Mock(side_effect=Miss("refused")))
    result = rewritten(joined_before_a_write, torch.randn(4, 3))
    assert engine.first_error.called and not result.fired
    assert "clone" not in [node.target for node in result.graphs[0].graph.nodes]
