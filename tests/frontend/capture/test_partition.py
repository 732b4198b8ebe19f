"""What the forward saves, and what the backward computes again."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxfuse
from tests.support.agree import assert_agrees


def backward_of(fn, *sizes, **options):
    args = [torch.empty(size, device="meta", requires_grad=True) for size in sizes]
    report = fxfuse.explain(fn, args, backward=True, options=options)
    saved = report.programs[0].kept_bytes // args[0].nbytes - 1
    return saved, [step for step in report.steps if step.graph == "backward"]


def test_a_fused_chain_saves_nothing():
    saved, steps = backward_of(lambda x: (x * 2).sin().cos().tanh() * x, (512, 512))
    assert saved == 0 and len(steps) == 1


def test_what_an_eager_call_reads_is_saved_not_recomputed():
    saved, steps = backward_of(lambda x, w: F.gelu(x) @ w, (512, 512), (512, 512))
    assert saved == 1 and not any("gelu" in getattr(step, "ops", ()) for step in steps)


def test_without_kernels_nothing_runs_twice():
    _, steps = backward_of(lambda x: (x * 2).exp().tanh(), (512, 512), fuse=False)
    assert sorted(step.op.split(".")[1] for step in steps) == ["mul", "mul", "tanh_backward"]


def test_a_mask_is_recomputed_although_its_source_is_saved():
    fn = lambda x, w: F.batch_norm(x, None, None, training=True).relu() @ w
    _, steps = backward_of(fn, (1 << 16, 512), (512, 512))
    assert sum(step.bytes_moved for step in steps if hasattr(step, "ops")) < 5.1 * (1 << 16) * 512 * 4


def block(x, w):
    return F.dropout((x @ w).tanh(), 0.2) @ w


def test_checkpointing_saves_nothing_inside_its_region():
    plain, _ = backward_of(block, (512, 512), (512, 512))
    saved, steps = backward_of(
        lambda x, w: checkpoint(lambda x: (x @ w).tanh() @ w, x, use_reentrant=False), (512, 512), (512, 512)
    )
    assert (plain, saved) == (2, 0) and sum(
        getattr(step, "op", "") == "aten.mm.default" for step in steps
    ) == 5


@pytest.mark.parametrize("target", ["cuda", "cpu"])
@pytest.mark.parametrize("op", [F.relu, torch.sin, lambda x: x**3, lambda x: x.log_softmax(-1)])
def test_a_derivative_inside_a_checkpoint_is_not_saved_either(op, target):
    fn = lambda x, w: checkpoint(lambda x: op(x @ w).sum(-1), x, use_reentrant=False)
    args = [torch.randn(size, requires_grad=True) for size in [(256, 64), (64, 2048)]]
    forward, _ = fxfuse.explain(fn, args, backward=True, target=target).programs
    assert forward.kept_bytes == 256 * 4  # the result


@pytest.mark.parametrize(
    "region", [block, lambda x, w: F.layer_norm(x @ w, [8]).softmax(-1) @ w], ids=["dropout", "norms"]
)
def test_checkpointed_gradients_agree(region, device):
    args = tuple(torch.randn(8, 8, device=device, requires_grad=True) for _ in range(2))
    random = {"run_and_save_rng_state", "run_with_rng_state", "graphsafe_run_with_rng_state"}
    assert_agrees(
        lambda x, w: checkpoint(region, x, w, use_reentrant=False) * 2, args, eager={"mm", "div", *random}
    )


def test_an_argument_that_is_overwritten_is_saved_as_it_was(device):
    def fn(x, w):
        y = w * x.clone().sin()
        x.mul_(3)
        return y

    assert_agrees(fn, (torch.randn(9, device=device), torch.randn(9, device=device, requires_grad=True)))
