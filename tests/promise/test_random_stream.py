"""A draw advances the stream once, and in its turn, whether or not anything uses it."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.promise.test_gradients import assert_like_eager


class Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(torch.rand_like(x))  # only the backward reads it
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        torch.rand(2, device=gradient.device)
        torch.rand_like(gradient)
        return gradient * ctx.saved_tensors[0] + torch.rand(3, 4, device=gradient.device)


def discards(x):
    torch.rand(5, device=x.device)
    first = torch.randn_like(x)
    F.dropout(x, 0.5)
    F.dropout2d(x[None, :, :, None], 0.5)
    F.gumbel_softmax(x).sum()
    torch.empty_like(x).exponential_()
    torch.multinomial(x.detach().softmax(-1), 1)
    torch.randperm(9, device=x.device)
    F.rrelu(x, training=True)
    F.scaled_dot_product_attention(x[None], x[None], x[None], dropout_p=0.5)
    kept = x
    if x.requires_grad:
        checkpoint(lambda x: F.dropout(x, 0.5), x, use_reentrant=False)
        kept = checkpoint(lambda x: (torch.rand_like(x), F.dropout(x, 0.5).sin())[1], x, use_reentrant=False)
    result = Noisy.apply(x * first + kept + torch.rand_like(x) * 0 + F.dropout(x.sin(), 0.5))
    torch.randint(9, (3,), device=x.device)
    return result


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("fuse", [True, False])
def test_an_unused_draw_advances_the_stream(train, fuse, device):
    def scenario(fn):
        x = torch.randn(3, 4, device=device, requires_grad=train)
        result, after_forward = fn(x), torch.rand(3, device=device)
        gradients = torch.autograd.grad(result.sum(), x) if train else ()
        return result, after_forward, gradients, torch.rand(3, device=device)

    assert_like_eager(scenario, discards, fuse=fuse)


def test_an_unused_draw_advances_its_own_generator(device):
    generator = torch.Generator(device)

    def fn(x):
        torch.rand(3, generator=generator, device=device)
        return (x + torch.rand(3, generator=generator, device=device)) * 2

    found = []
    for each in (fn, torch.compile(fn, backend="fxfuse", options={"interpret": True, "on_error": "raise"})):
        generator.manual_seed(0)
        found.append((each(torch.zeros(3, device=device)).tolist(), generator.get_state().tolist()))
    assert found[0] == found[1]
