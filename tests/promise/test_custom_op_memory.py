"""Custom ops that keep tensors from one call to the next, and that no schema tells of."""

import warnings

import pytest
import torch
from torch._functorch import config as aot_config

from tests.support import custom_ops as ops
from tests.support.agree import STRICT, assert_agrees
from tests.support.scenarios import assert_plays_alike, like_eager, random, with_gradients

STATE = {}


def _staged(x):
    return STATE.setdefault("workspace", torch.empty_like(x)).copy_(x)


def _keep(x):
    STATE["kept"] = x
    return x + 1


def _scale_kept(x):
    return x + STATE["kept"].mul_(3)


def _add_kept(x):
    return x + STATE["kept"]


def _total(x):
    return STATE.setdefault("total", torch.zeros_like(x))


def _define(function):
    op = torch.library.custom_op(
        f"fxfuse_test::{function.__name__}", function, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    return op


staged, keep, scale_kept, add_kept, total = map(_define, (_staged, _keep, _scale_kept, _add_kept, _total))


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


@like_eager
def test_a_custom_op_sees_writes_to_an_operand_that_it_kept(compile, device):
    def fn(x):
        y = x * 2
        first = keep(y)
        y.add_(1).mul_(3)
        second = add_kept(x)
        y[1:] = 5
        third = add_kept(x)
        y.neg_()
        return first + second * third + y

    return compile(fn)(random(device, 4, 4)), STATE["kept"]


@like_eager
def test_writes_to_a_custom_ops_result_reach_its_state(compile, device):
    def fn(x):
        total(x).add_(x)
        return total(x).mul_(2) + 1

    STATE.clear()
    compiled, x = compile(fn), random(device, 4, 4)
    return compiled(x), compiled(x), STATE["total"]


@like_eager
def test_a_custom_op_sees_each_earlier_write_to_an_argument(compile, device):
    def whole(x, state):
        seen = []
        for _ in range(2):
            state.mul_(2).add_(x)
            seen.append(add_kept(x))
        state.copy_(x @ x)
        return seen, add_kept(x), state

    def parts(x, state):
        state[0] = x[1]
        first = add_kept(x)
        state[1:].add_(1)
        return first, add_kept(x)

    def trained(x, state):
        state.add_(1)
        return add_kept(x) * weight

    x, STATE["kept"], weight = random(device, 4, 4), random(device, 4, 4), random(device, 4, grad=True)
    return with_gradients([compile(fn)(x, STATE["kept"]) for fn in (whole, parts, trained)], weight)


def test_an_operand_sees_its_ops_write_to_another(device):
    def scenario(compile, device):
        return compile(lambda x: ops.bump([y := x * 2], y) + y)(random(device, 4))

    assert_plays_alike(scenario, device, backend="fxfuse", options=STRICT)


@torch.library.custom_op("fxfuse_test::count", mutates_args=())
def count(x: torch.Tensor) -> None:
    STATE["calls"] = STATE.get("calls", 0) + 1


count.register_fake(lambda x: None)


@like_eager
def test_an_unused_call_runs_once(compile, device):
    def fn(x, w):
        count(x)
        keep(x * 2)
        total(x).add_(x)
        return add_kept(x) * x * w

    STATE.clear()
    x, w = random(device, 4), random(device, 4, grad=True)
    return with_gradients(compile(fn)(x, w), w), STATE["calls"], STATE["total"]


library = torch.library.Library("fxfuse_test", "FRAGMENT")
library.impl(library.define("same(Tensor x) -> Tensor"), lambda x: x, "CompositeExplicitAutograd")
torch.library.register_fake("fxfuse_test::same", torch.empty_like, lib=library)


@like_eager
def test_an_op_may_return_its_operand(compile, device):
    def fn(x):
        same = torch.ops.fxfuse_test.same
        y, z = x * 2, x * 3
        same(y).add_(1)
        twins = same(z), same(x)
        before = twins[0] * 3 + 1
        z[1:].add_(1)
        x.add_(1)
        return y * 3 + 1, before - (twins[0] * 3 + 1), twins[1] * 3 + 1

    with warnings.catch_warnings(action="ignore"), aot_config.patch(check_custom_op_aliasing=False):
        return compile(fn)(random(device, 4))


def test_writes_that_a_custom_op_could_see_cost_no_launch(device):
    def fn(x):
        y = x * 2
        y += staged(y)
        return staged(y.sin()).relu_()

    assert_agrees(lambda x: fn(x) + 1, (random(device, 64),), eager={"staged"}, launches=3)
