"""`chunked_cross_entropy`: eager's loss and gradients, in a fraction of the memory."""

import math

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.frontend.rules import logits
from tests.frontend.rewrite.support import leaf, meta, rewritten
from tests.support.agree import STRICT, assert_agrees, watching

ROWS, WIDTH, CLASSES = 12, 8, 261
NAME = "chunked_cross_entropy"


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(logits, "LEAST_BYTES_IN_TRAINING", 0)
    monkeypatch.setattr(logits, "LEAST_BYTES", 0)


def loss(x, weight, target, bias=None, **keywords):
    return F.cross_entropy(F.linear(x, weight, bias).float().view(-1, weight.shape[0]), target, **keywords)


def operands(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    target = torch.randint(CLASSES, (ROWS,))
    target[:3] = torch.tensor([-100, 0, CLASSES - 1])
    x, weight = leaf(2, ROWS // 2, WIDTH, dtype=dtype), leaf(CLASSES, WIDTH, dtype=dtype)
    return [each.detach().to(device).requires_grad_(each.requires_grad) for each in (x, weight, target)]


def test_the_peak_falls_by_more_than_60_percent():
    x, weight = meta(4, 4096, 4096, grad=True), meta(131072, 4096, grad=True)
    args = x, weight, meta(16384, dtype=torch.int64)
    peak = lambda **options: fxfuse.explain(loss, args, backward=True, options=options).peak_bytes
    gradients = x.nbytes + weight.nbytes
    assert peak() - gradients < 0.4 * (peak(disable=[NAME]) - gradients)


def test_fused_chunks_agree_with_eager_although_a_bias_hides_one(any_size, device):
    x, weight, target = operands(device=device)
    bias = torch.randn(CLASSES, device=device)
    bias[128:256], target[(target >= 128) & (target < 256)] = -math.inf, 1
    built = assert_agrees(
        loss, (x, weight, target, bias.requires_grad_()), eager=["mm", "addmm"], scaled=1e-5
    )
    buffers = [each.nbytes for plan in built.plans for each in plan.program.storages.values()]
    assert ROWS * CLASSES * 4 not in buffers


@pytest.mark.sweep
def test_half_precision_chunks_agree_with_eager(any_size, device):
    built = assert_agrees(loss, tuple(operands(torch.bfloat16, device)), eager=["mm"], scaled=1e-2)
    assert str(built.plans[0].program).count("call mm") > 1


@pytest.mark.parametrize("keywords", [{"reduction": "sum", "ignore_index": 0}, {"reduction": "none"}])
def test_other_reductions_and_a_frozen_weight(any_size, keywords):
    x, weight, target = operands()
    fn = lambda x, weight, target: loss(x, weight, target.abs(), **keywords)
    assert NAME in rewritten(fn, x, weight.detach(), target, exact=False).fired


@pytest.mark.parametrize(
    "arranged",
    [
        lambda logits, target: (logits.contiguous().float().view(-1, CLASSES), target.flatten()),
        lambda logits, target: (logits[..., :-1, :].contiguous().view(-1, CLASSES), target[:, 1:].flatten()),
        lambda logits, target: (logits[:, 1:].mT, target[:, :-1]),
        lambda logits, target: (logits.permute(0, 2, 1), target),
    ],
)
def test_logits_may_be_shifted_or_have_their_classes_second(any_size, arranged):
    fn = lambda x, w, target: F.cross_entropy(*arranged(F.linear(x, w), target.view(2, -1)), reduction="none")
    assert NAME in rewritten(fn, *operands(), exact=False).fired


SCALINGS = {
    "divided": lambda logits: logits / 3,
    "multiplied": lambda logits: 0.3 * logits,
    "capped": lambda logits: torch.tanh(logits / 3.0) * 5.0,
}


def scaled_loss(name):
    return lambda x, w, target: F.cross_entropy(
        SCALINGS[name](F.linear(x, w)).float().view(-1, len(w)), target
    )


@pytest.mark.parametrize("name", SCALINGS)
def test_logits_may_be_scaled_or_capped(any_size, name):
    assert NAME in rewritten(scaled_loss(name), *operands(), exact=False).fired


@pytest.mark.sweep
def test_capped_chunks_agree_with_eager_in_half_precision(any_size, device):
    args = tuple(operands(torch.bfloat16, device))
    built = assert_agrees(scaled_loss("capped"), args, eager=["mm"], scaled=1e-2)
    assert str(built.plans[0].program).count("call mm") > 1


def test_a_row_that_is_sliced_off_reaches_the_gradients_as_in_eager(any_size, device):
    fn = lambda x, w, target: F.cross_entropy(F.linear(x, w)[:, :-1].flatten(0, 1), target[:-2])
    x, weight, target = operands(device=device)
    x.detach()[0, -1, 0], x.detach()[1, -1] = math.nan, 3e38
    built = assert_agrees(fn, (x, weight, target), eager=["mm"])
    assert str(built.plans[0].program).count("call mm") > 1


def test_a_loss_scale_keeps_small_float16_gradients(any_size):
    """Without the scale, most gradients of the logits underflow."""
    x, weight, target = operands()

    def step(x, weight):
        with torch.autocast("cpu", torch.float16):
            return loss(x, weight, target) / 4096

    def gradient(fn, scale):
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        return torch.autograd.grad(scaler.scale(fn(x, weight)), weight)[0] / scale

    exact = torch.autograd.grad(loss(x, weight, target) / 4096, weight)[0]
    error = lambda fn, scale: (gradient(fn, scale) - exact).norm()
    with watching() as built:
        compiled = torch.compile(step, backend="fxfuse", options={"fuse": False, "on_error": "raise"})
        assert error(compiled, 2.0**16) < 2 * error(step, 2.0**16) < error(step, 1.0)
    assert str(built.plans[0].program).count("call mm") > 1
    assert not gradient(compiled, 2.0**40).isfinite().all()  # so the scaler skips the step


def test_a_target_out_of_range_still_raises(any_size):
    x, weight, target = operands()
    target[4] = CLASSES
    options = STRICT | {"fuse": False}
    with torch.inference_mode(), pytest.raises(IndexError, match=f"Target {CLASSES} is out of bounds"):
        torch.compile(loss, backend="fxfuse", options=options)(x, weight, target)


def test_logits_that_are_returned_or_smoothed_stay_whole(any_size):
    def fn(x, weight, target):
        whole = F.linear(x.flatten(0, 1), weight)
        return F.cross_entropy(whole, target), whole, loss(x, weight, target, label_smoothing=0.1)

    assert NAME not in rewritten(fn, *operands()).fired
    fewer_classes = lambda x, w, target: F.cross_entropy(F.linear(x, w)[..., 1:].flatten(0, 1), target % 7)
    assert NAME not in rewritten(fewer_classes, *operands()).fired
