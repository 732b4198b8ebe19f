"""Runs a whole scenario twice, in eager and compiled, and compares whatever it returns."""

import functools

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.support.agree import STRICT, assert_same, tensors, watching

PATHS = {"kernels": STRICT, "plain": {"on_error": "raise"}}


def play(scenario, compile, device):
    torch.manual_seed(0)
    seen = scenario(compile, device)
    others = [leaf for leaf in tree_leaves(seen) if not isinstance(leaf, torch.Tensor)]
    return {"output": tensors(seen), "argument": []}, [(type(leaf), leaf) for leaf in others]


def assert_plays_alike(scenario, device, **keywords):
    want, want_others = play(scenario, lambda fn, **_: fn, device)
    with watching() as built:
        got, got_others = play(scenario, functools.partial(torch.compile, fullgraph=True, **keywords), device)
    assert_same(got, want)
    assert got_others == want_others
    return built


def like_eager(scenario):
    """Makes a test of `scenario(compile, device)`, which runs with kernels and on the plain CPU path."""

    @pytest.mark.parametrize("path", PATHS)
    def test(path, device):
        built = assert_plays_alike(scenario, device, backend="fxfuse", options=PATHS[path])
        assert built.kernels if path == "kernels" else built.plans, f"nothing compiled: {built.eager_calls}"

    test.scenario = scenario
    return test


def random(device, *sizes, grad=False):
    return torch.randn(sizes).to(device).requires_grad_(grad)


def with_gradients(outputs, *leaves):
    """The outputs, and the gradient of each leaf, which may be None."""
    loss = sum((each * each).sum() for each in tensors(outputs) if each.requires_grad)
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
    return outputs, [
        each if each is None else each.clone(memory_format=torch.contiguous_format) for each in gradients
    ]
