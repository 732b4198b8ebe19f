"""`flex_attention` runs in torch's fused kernels, and a plan shows when it doesn't."""

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fxfuse
from fxfuse._compat import flex
from fxfuse.lower import flex as handing_over
from tests.support.agree import assert_agrees

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
EAGER = {"flex_attention", "flex_attention_backward"}


def biased(q, k, bias, mask=None):
    return flex_attention(q * 2, k, k, lambda score, b, h, i, j: score + bias[j], mask).tanh()


def operands(length, device="cpu", grad=False):
    q, k = (torch.randn(1, 2, length, 16, device=device, requires_grad=grad) for _ in range(2))
    return q, k, torch.randn(max(length, 256), device=device)


@pytest.fixture
def regions(monkeypatch):
    """The graphs that torch is asked to fuse, each with the count of its calls."""
    calls, compile_region = [], flex.compile_region

    def counting(module):
        compiled, at = compile_region(module), len(calls)
        calls.append(0)

        def run(*args):
            calls[at] += 1
            return compiled(*args)

        return run

    monkeypatch.setattr(handing_over, "FEW_SCORES", 0)
    monkeypatch.setattr(flex, "compile_region", counting)
    return calls


@pytest.mark.sweep  # on the CPU, Inductor's C++ takes some 20 s
def test_layers_share_one_fused_kernel_for_every_length(regions, device):
    def fn(q, k, bias):
        k = torch.cat([k, k[:, :, :1]], 2)
        return biased(biased(q, k, bias), k, bias)

    calls = [operands(length, device) for length in (130, 141)]
    for x in calls[0][:2]:
        torch._dynamo.mark_dynamic(x, 2)
    assert_agrees(fn, calls, eager=EAGER)
    assert regions == [4]


@pytest.mark.sweep
def test_a_block_mask_and_gradients(regions, device):
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 160, 160, device)
    trains = device != "cpu"  # torch has no backward there
    assert_agrees(lambda *args: biased(*args, mask), operands(160, device, trains), eager=EAGER, scaled=1e-4)
    assert regions == [1] * (1 + trains)


def test_a_kernel_that_torch_cannot_build_leaves_the_op_unfused(monkeypatch, interpreter):
    def refuse(module):
        raise NotImplementedError("no such kernel")

    monkeypatch.setattr(handing_over, "FEW_SCORES", 0)
    monkeypatch.setattr(flex, "compile_region", refuse)
    with pytest.warns(RuntimeWarning, match="flex_attention, with all its scores.*no such kernel"):
        assert_agrees(biased, operands(8), eager=EAGER, options={"on_error": "eager"})


def test_a_plan_counts_the_scores_only_where_they_are_stored(monkeypatch):
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *_: None)
    q, k, bias = operands(4096, "meta", grad=True)
    scores = 2 * 4096**2 * 4

    def plan(bias, **options):
        report = fxfuse.explain(biased, (q, k, bias), backward=True, options=options)
        return ["fused" in call.reason for call in report.eager_calls if "flex" in call.op], report.peak_bytes

    (fused, peak), (learned, learned_peak) = plan(bias), plan(bias.requires_grad_())
    assert fused == [True, True] and peak < scores / 10
    assert learned == [True, False] and learned_peak > scores  # its gradient would need atomics
    assert plan(bias, numerics="fast")[0] == [True, True]


def test_the_sort_of_a_lone_block_is_no_eager_call(device):
    x = torch.tensor([[1.0], [torch.nan], [-0.0]], device=device, requires_grad=True)
    assert_agrees(lambda x: tuple(x.sort(dim=1, stable=True)), (x,), exact=True)
