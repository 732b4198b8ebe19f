"""Custom ops that keep tensors from one call to the next, and that no schema tells of."""

import pytest
import torch

from tests.support.scenarios import like_eager, random, with_gradients

STATE = {}


def _staged(x):
    return STATE.setdefault("workspace", torch.empty_like(x)).copy_(x)


def _keep(x):
    STATE["kept"] = x
    return x + 1


def _scale_kept(x):
    return x + STATE["kept"].mul_(3)


def _define(function):
    op = torch.library.custom_op(
        f"fxfuse_test::{function.__name__}", function, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    return op


staged, keep, scale_kept = map(_define, (_staged, _keep, _scale_kept))


@pytest.fixture(autouse=True)
def no_state():
    STATE.clear()


@like_eager
def test_a_custom_ops_result_is_read_when_eager_reads_it(compile, device):
    def fn(x):
        first = staged(x)
        early = [first * 2 + 1, first.t().clone(), first.clone(), first * 1, -first, first.sum(0), first @ x]
        second = staged(x - 1)
        late = [first * 2 + 1, first @ x]
        return (
            early[0] - (second * 2 + 1),
            [each + late[0] for each in early[1:]],
            -early[4] + late[1],
            first + 0.5,
        )

    return compile(fn)(random(device, 4, 4))


@like_eager
def test_a_custom_op_may_write_to_an_operand_that_it_kept(compile, device):
    def fn(x):
        y = x * 2
        before = [keep(y), y.sin(), y.clone()]
        return scale_kept(x) + before[0] + before[1] + before[2] + y.sin() + (x * 2).cos()

    return compile(fn)(random(device, 4, 4))


@like_eager
def test_an_argument_may_be_a_custom_ops_workspace(compile, device):
    def fn(x, y):
        before = y * 2 + 1, y.clone()
        return staged(x) - before[0] - before[1] + (y * 2 + 1)

    x = random(device, 4, 4)
    return compile(fn)(x, staged(x * 3))


@like_eager
def test_the_backward_never_recomputes_from_a_custom_ops_result(compile, device):
    x, w = random(device, 4, 4), random(device, 4, 4, grad=True)
    return with_gradients(compile(lambda x, w: (staged(x) + 1) * w + (staged(x * 3) + 1).sum())(x, w), w)
