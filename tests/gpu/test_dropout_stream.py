"""Dropout's place in a CUDA generator's stream: its first-use check, long tensors and CUDA graphs."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from fxfuse.backends.triton import dropout_check
from tests.support.agree import STRICT, assert_agrees, fusing

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def twice(x):
    return F.dropout(F.dropout(x * 3, 0.25) + 1, 0.5)


def test_threads_that_take_several_turns():
    fn = lambda x: (F.dropout(x.repeat(5000, 1), 0.1)[::999], F.dropout(x * 2, 0.1))
    assert_agrees(fn, (torch.randn(1000, device="cuda", dtype=torch.bfloat16),), exact=True)


@pytest.mark.parametrize("fault", ["bits", "offset"])
def test_dropout_stays_in_eager_if_its_kernel_draws_otherwise(fault, monkeypatch):
    def other(x, p, train, original=torch.native_dropout):
        result, mask = original(x, p, train)
        if fault == "offset":
            torch.rand(1, device="cuda")
        return result.flip(0) if fault == "bits" else result, mask

    monkeypatch.setattr(torch, "native_dropout", other)
    monkeypatch.setattr(dropout_check, "_checked_threads", dropout_check._checked_threads.__wrapped__)
    monkeypatch.setattr(dropout_check, "warn_once", warnings.warn)
    with pytest.warns(UserWarning, match="leaves torch.float32 dropout to eager"):
        built = assert_agrees(twice, (torch.randn(64, device="cuda"),), exact=True, eager={"native_dropout"})
    assert "native_dropout" in built.eager_calls


def steps(forward_and_backward):
    torch.manual_seed(5)
    found = [[each.tolist() for each in forward_and_backward()] for _ in range(4)]
    assert found[-1] != found[-2]
    return found, torch.cuda.default_generators[0].get_offset()


def stepping(fn, x):
    return lambda: (y := fn(x), *torch.autograd.grad(y, x, y))


def test_the_cudagraphs_option_draws_anew_in_each_replay(caplog):
    x = torch.randn(64, device="cuda", requires_grad=True)
    compiled = torch.compile(twice, backend="fxfuse", options=STRICT | {"cudagraphs": True})
    with fusing(), caplog.at_level("DEBUG", "fxfuse.backends.triton.cudagraphs"):
        assert steps(stepping(compiled, x)) == steps(stepping(twice, x))
    assert caplog.text.count("recorded CUDA graph") == 2


def test_a_callers_own_graphs_draw_anew_in_each_replay():
    x = torch.randn(64, device="cuda", requires_grad=True)
    compiled, side = torch.compile(twice, backend="fxfuse", options=STRICT), torch.cuda.Stream()
    forward, backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with fusing(), torch.cuda.stream(side):
        stepping(compiled, x)()
    with torch.cuda.graph(forward, stream=side):
        y = compiled(x)
    with torch.cuda.graph(backward, stream=side):
        (gradient,) = torch.autograd.grad(y, x, y)

    def replay():
        forward.replay()
        backward.replay()  # by now the generator has moved on
        return y, gradient

    assert steps(replay) == steps(stepping(twice, x.detach().requires_grad_()))
