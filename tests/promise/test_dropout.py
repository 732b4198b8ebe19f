"""Dropout keeps eager's masks and stream, cuts no fusion, and saves little for the backward."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fxfuse.ir.buffers import Buffer
from fxfuse.ir.steps import Kernel, values_in
from tests.support.agree import STRICT, assert_agrees

DRAWS = {"cpu": {"bernoulli"}, "cuda": set()}  # the eager calls that a dropout leaves


def leaf(device, *shape, dtype=torch.float32):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def saved_bytes(built):
    """Of the backward's arguments that the forward made."""
    return sum(value.nbytes for value in built.plans[-1].program.graph.saved if isinstance(value, Buffer))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_one_kernel_runs_through_dropout_and_its_mask_is_small(dtype, device):
    def fn(x, y):
        return F.dropout(x + y, 0.3) - y

    args = leaf(device, 20, 48, dtype=dtype), leaf(device, 20, 48, dtype=dtype)
    built = assert_agrees(fn, args, exact=True, eager=DRAWS[device], launches=2)
    assert saved_bytes(built) == {"cpu": 20 * 48, "cuda": 16}[device]


LAYOUTS = {
    "permuted": lambda x: x.permute(2, 0, 1),
    "from an offset": lambda x: x[1:],
    "by fours": lambda x: x.flatten()[4:-8],
}


@pytest.mark.parametrize("view", LAYOUTS.values(), ids=LAYOUTS)
def test_the_mask_follows_the_order_of_memory(view, device):
    fn = lambda x: F.dropout(view(x * 3), 0.6).flip(0)
    x = leaf(device, 3, 5, 8, dtype=torch.bfloat16)
    assert_agrees(fn, (x,), exact=True, eager=DRAWS[device], options={"verify": True})


def test_rows_of_odd_length_read_a_stored_mask(device):
    built = assert_agrees(lambda x: F.dropout(x.softmax(-1), 0.3), (leaf(device, 8, 7),), eager=DRAWS[device])
    kernels = [step for plan in built.plans for step in plan.program.graph.steps if isinstance(step, Kernel)]
    assert not any(each.reductions and "philox" in repr(each) for each in kernels)


def test_other_forms_of_cudas_kernel_stay_eager_calls_in_one_stream(device):
    def fn(x):
        y = x * 3
        odd, misaligned, strided, unknown = y[:15], y[1:17], y[::2], x
        forms = [odd, y, misaligned, y[:16], strided, y.double(), unknown, y]
        return [F.dropout(each, 0.5) + 1 for each in forms], torch.rand_like(x)

    x = torch.randn(33, device=device)[1:]
    assert_agrees(fn, (x,), exact=True, eager={"bernoulli", "native_dropout", "rand_like"})


def test_a_kept_element_is_scaled_and_a_dropped_one_multiplied(device):
    x = torch.tensor([torch.inf, torch.nan, -1.0, 3e38] * 8, device=device)
    assert_agrees(lambda x: F.dropout(-x, 0.4), (x,), exact=True, eager=DRAWS[device])


def test_dropout_in_place_by_channel_and_by_sample(device):
    def fn(x):
        y = F.dropout(x * 2, 0.25, inplace=True) + F.dropout2d(x, 0.5) + F.alpha_dropout(x, 0.2, True)
        return y * x.new_empty(len(x), 1, 1, 1).bernoulli_(0.7).div_(0.7)

    x = leaf(device, 4, 3, 2, 6).detach().to(memory_format=torch.channels_last).requires_grad_()
    built = assert_agrees(fn, (x,), eager={"bernoulli"})
    commands = built.plans[0].program.commands
    drawn = [each.result for each in commands if getattr(each, "reason", None)]
    assert [each.dtype for each in values_in(drawn)] == [torch.bool] * 4


def test_dynamic_sizes(device):
    fn = lambda x: F.dropout(x.repeat(1, 4) * 2, 0.5).sum(0)
    calls = [(leaf(device, rows, 3),) for rows in (5, 9)]
    assert len(assert_agrees(fn, calls, dynamic=True, eager=DRAWS[device]).plans) <= 4


def test_a_checkpoint_makes_the_same_mask_again(device):
    fn = lambda x: checkpoint(lambda x: F.dropout(x.cos(), 0.5).sin(), x, use_reentrant=False)
    replays = {"run_and_save_rng_state", "run_with_rng_state"} if device == "cpu" else set()
    assert_agrees(fn, (leaf(device, 6, 8),), eager=replays)


def test_verify_does_not_repeat_a_draw_that_gives_only_its_sizes(interpreter):
    def fn(x):
        whole = (x * x).to(torch.int8)
        first = F.dropout(torch.stack([whole] * 8, 2).bfloat16(), 0.5).amax(2)
        moved = whole.movedim(2, 1)
        return whole, first, moved + torch.full_like(F.dropout((moved // 4).float() + 1, 0.5), 4)

    following, options = [], STRICT | {"verify": True, "fusion_threshold": 4}
    for each in (fn, torch.compile(fn, backend="fxfuse", options=options)):
        torch.manual_seed(0)
        each(torch.ones(2, 6, 3, dtype=torch.bool).permute(2, 1, 0))
        following.append(torch.rand(1))
    assert torch.equal(*following)
