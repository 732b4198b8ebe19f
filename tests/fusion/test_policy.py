"""A user's say in fusion."""

import random

import pytest
import torch

import fxfuse
from fxfuse.runtime.graph_cache import GraphCacheEntry
from tests.fuzz import test_fuzz
from tests.support.agree import assert_agrees, watching

READ = GraphCacheEntry.read


def softmax_of_a_sum(x, bias):
    return (x + bias).tanh().softmax(-1) * 2


def widely_read(x, y):
    return x.erfinv().tan().exp().sin().erf().tanh() * y


def meta(*shape):
    return torch.empty(shape, device="meta")


def test_it_sees_both_kernels_and_may_refuse_to_join_them():
    def not_into_a_reduction(candidate):
        seen.append(candidate)
        return False if "tanh" in candidate.first.ops and candidate.second.reduces else None

    seen, args = [], (meta(512, 256), meta(256))
    assert fxfuse.explain(softmax_of_a_sum, args).decisions == []
    report = fxfuse.explain(softmax_of_a_sum, args, options={"policy": not_into_a_reduction})
    assert [kernel.ops[:2] for kernel in report.kernels] == [("add", "tanh"), ("softmax", "mul")]
    first = seen[0]
    assert (first.move, first.graph, first.first.ops, first.second.ops) == (
        "merge",
        "inference",
        ("add",),
        ("tanh",),
    )
    assert first.first.reads == ((512, 256), (256,)) and first.after[0].writes == ((512, 256),)
    assert first.default and first.seconds_saved > 0 and "tanh()" in first.second.lines[0]
    assert [decision.candidate for decision in report.decisions] == seen
    assert "refused merge in inference: [add tanh], [softmax" in str(report)


def test_it_may_force_a_recomputation_that_does_not_pay():
    args = meta(4096), meta(4096, 4096)
    assert fxfuse.explain(widely_read, args).launches == 2
    report = fxfuse.explain(widely_read, args, options={"policy": lambda candidate: True})
    assert report.launches == 1 and "forced recompute" in str(report)


@pytest.mark.parametrize("answers", [[False], [True], [False, True, None]], ids=str)
def test_no_answers_make_a_program_wrong(answers, device):
    def fn(x, bias, out):
        y = torch.cat([x.t() * 2, x + bias]).softmax(0)
        out[1:] += out[:-1] * y[0].detach()
        return y.flip(0).sum(1) * y.t(), out.roll(1, 0) + 1

    pick = random.Random(0).choice
    x, bias = (torch.randn(shape, device=device, requires_grad=True) for shape in ((5, 5), (5,)))
    assert_agrees(
        fn, (x, bias, torch.randn(3, 5, device=device)), options={"policy": lambda _: pick(answers)}
    )


def test_a_cached_graph_serves_only_a_policy_that_answers_alike(monkeypatch):
    monkeypatch.setattr(GraphCacheEntry, "read", READ)
    x = torch.randn(9, requires_grad=True)
    fn = lambda x: ((x + 1) * x * 3, x * x + 2)

    def planned(policy):
        torch.compiler.reset()
        with watching() as built:
            results = torch.compile(fn, backend="fxfuse", options={"policy": policy, "on_error": "raise"})(x)
        kernels = len(built.tiles)
        torch.testing.assert_close(*(torch.autograd.grad(each[1].sum(), x) for each in (results, fn(x))))
        return kernels

    answering = lambda answer: lambda candidate: answer
    fused = planned(None)
    assert planned(answering(False)) > fused > 0
    assert planned(answering(False)) == 0
    assert planned(answering(None)) == fused


def test_a_bad_policy_is_named():
    with pytest.raises(ValueError, match="'policy' must be None or a function"):
        fxfuse.explain(torch.sin, (meta(3),), options={"policy": "greedy"})
    with pytest.raises(Exception, match="a policy must return True, False or None, not 1"):
        fxfuse.explain(softmax_of_a_sum, (meta(3, 4), meta(4)), options={"policy": lambda candidate: 1})


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(20))
def test_random_answers_keep_random_programs_right(seed, monkeypatch):
    pick = random.Random(seed).choice
    monkeypatch.setitem(test_fuzz.OPTIONS, "policy", [lambda _: True, lambda _: pick([False, True, None])])
    test_fuzz.fuzz(50, seed, "cpu", native=True)
