"""`compare` on functions that run a backward, or an optimizer, of their own."""

import pytest
import torch

import fxfuse
from fxfuse.tools.compare import formats, tables
from tests.tools.backends import PLAIN, compare, randn
from tests.tools.random_programs import judging, training_step


def test_a_whole_step_is_compared_and_titled_as_one(tmp_path):
    step, args = training_step()
    result = compare(step, args, ["fxfuse"])
    arm = result["fxfuse"]
    assert arm.correct and not arm.notes, (arm.error, arm.notes)
    assert arm.agreement.output_error is None  # all but the counters depends on the dropout
    assert "backward" in [each.name for each in arm.plan.timelines]
    assert any(each.source for each in arm.plan.steps)
    result.save(tmp_path / "report.json")
    assert tables.title(formats.load(tmp_path / "report.json")) == "step, training step"
    assert torch.is_grad_enabled()


def test_explain_takes_a_whole_step_as_it_is():
    weight = randn(64, requires_grad=True)
    report = fxfuse.explain(lambda x: (x * weight).sin().sum().backward(), (randn(64),))
    assert [program.name for program in report.programs] == ["forward", "backward"]
    assert weight.grad is None
    with pytest.raises(RuntimeError, match="does not require grad"):
        fxfuse.explain(lambda x: x.sin().sum().backward(), (randn(64),))


def test_a_second_backward_of_a_whole_step_is_refused():
    with pytest.raises(ValueError, match="runs its own backward"):
        compare(*training_step(), [], backward=True)


@pytest.mark.parametrize("before", [None, torch.ones(64)])
def test_gradients_that_a_function_leaves_behind_are_checked(before):
    weight = randn(64, requires_grad=True)
    weight.grad = before
    step = lambda x, scale=1: (x * weight * scale).sin().sum().backward()
    assert tables.title(compare(step, (randn(64),), [])) == "<lambda>, forward and backward"
    with judging(step, (randn(64),)) as verdict:
        assert verdict(step).gradient_error < 1e-6
        assert verdict(lambda x: step(x, 1.001)).detail.startswith("weight.grad has an error")
        assert not verdict(lambda x: None).correct
    assert weight.grad is before and (before is None or before.eq(1).all())


def test_an_optimizer_alone_is_titled_as_one():
    weight = randn(8, requires_grad=True)
    weight.grad = torch.ones(8)
    assert compare(torch.optim.SGD([weight], 0.1).step, (), []).setup.kind == "optimizer step"


def test_inference_still_runs_without_gradients_and_keeps_its_own_error():
    modes = []
    result = compare(lambda x: (modes.append(torch.is_grad_enabled()), x + 1)[1], (randn(4),), {"a": PLAIN})
    assert result.setup.kind == "inference" and modes and not any(modes)

    def fails(x):
        raise KeyError(torch.is_grad_enabled())

    with pytest.raises(KeyError, match="False"):
        compare(fails, (randn(4),), [])
