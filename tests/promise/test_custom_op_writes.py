"""Writes that a custom op or a user's Triton kernel can see, although tracing would hide them."""

import inspect

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.agree import STRICT
from tests.support.scenarios import assert_plays_alike, like_eager, random, with_gradients

STATE = {}


@torch.library.custom_op("fxfuse_test::hold", mutates_args=())
def hold(x: torch.Tensor) -> torch.Tensor:
    STATE["held"] = x.detach()
    return x + 1


@torch.library.custom_op("fxfuse_test::add_held", mutates_args=())
def add_held(x: torch.Tensor) -> torch.Tensor:
    return x + STATE["held"]


for op in (hold, add_held):
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, grad: grad)


@like_eager
def test_a_custom_op_sees_writes_to_a_tensor_with_a_gradient(compile, device):
    def fn(x, w):
        y = x @ w
        first = hold(y)
        y.add_(1)
        second = add_held(x)
        y.mul_(w)  # whose backward needs the old value
        third = add_held(x)
        y[1:] = w[:3]
        return first * second + third * add_held(x) + y.sin()

    x, w = random(device, 4, 4, grad=True), random(device, 4, 4, grad=True)
    return with_gradients(compile(fn)(x, w), x, w), STATE["held"]


def test_a_custom_op_sees_writes_to_an_argument_with_a_gradient(device):
    def fn(y, w):
        y.mul_(w)
        return add_held(w) * y

    def scenario(compile, device):
        x, w = random(device, 4, 4, grad=True), random(device, 4, 4, grad=True)
        hold(y := x * 2)
        return with_gradients([compile(fn)(y, w), y], x, w)

    assert_plays_alike(scenario, device, backend="fxfuse", options=STRICT)


@like_eager
def test_a_custom_op_sees_a_write_whose_old_value_the_backward_needs(compile, device):
    def fn(x, w):
        y = x @ w
        first = hold(y)
        product = y.t().clone() @ (y * 2).sin()
        y.add_(1).relu_()
        return first + product + add_held(x)

    x, w = random(device, 4, 4, grad=True), random(device, 4, 4, grad=True)
    return with_gradients(compile(fn)(x, w), x, w), STATE["held"]


@like_eager
def test_a_custom_op_sees_a_parameter_that_was_updated(compile, device):
    def fn(x, w):
        with torch.no_grad():
            w.mul_(2)
        return add_held(x) * w

    hold(w := random(device, 4, grad=True))
    return with_gradients(compile(fn)(random(device, 4), w), w), w


@like_eager
def test_a_custom_op_sees_any_partial_write_to_an_argument(compile, device):
    def shifted(x, state):
        state[1:] = state[:-1].clone()
        return add_held(x)

    def transposed(x, state):
        state[:2, :2] += state[:2, :2].t() * 2
        return add_held(x)

    def read_later(x, state):
        old = state.clone()
        state[0] = x[1]
        return add_held(x) + old

    def multiplied(x, state):
        state[:2] = x[:2] @ state
        first = add_held(x)
        state[2:] = first[:2].cummax(1)[0]
        return add_held(first)

    def masked(x, state):
        state[x > 0] = 3
        return add_held(x)

    def scattered(x, state):
        state.index_add_(0, torch.arange(2, device=device), x[:2])
        first = add_held(x)
        state.scatter_(0, torch.ones(1, 4, dtype=torch.int64, device=device), state[2:3] * 2)
        return add_held(first)

    def twice(x, state):
        state[0] = x[1]
        between = state.clone()
        state[1] = x[2]
        return add_held(x) + between

    hold(state := random(device, 4, 4))
    functions = shifted, transposed, read_later, multiplied, masked, scattered, twice
    return [compile(fn)(random(device, 4, 4), state) for fn in functions], state


def fill_cache(x, cache):
    cache[3] = x * 2
    cache[5] = add_held(x)
    return add_held(x * 3) + 1


def test_partial_writes_between_custom_ops_copy_no_more_than_in_eager():
    hold(x := torch.ones(8))
    compiled, cache = torch.compile(fill_cache, backend="fxfuse"), torch.zeros(1000, 8)
    compiled(x, cache)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as run:
        compiled(x, cache)
    copied = [event.input_shapes[0] for event in run.events() if event.name == "aten::copy_"]
    assert copied and [1000, 8] not in copied


@like_eager
def test_a_custom_op_in_a_subgraph_sees_writes_outside_it(compile, device):
    def fn(x):
        y = x * 2
        first = checkpoint(lambda y: hold(y) + 1, y, use_reentrant=False)
        y.add_(1)
        return first + checkpoint(lambda x: add_held(x) + 1, x, use_reentrant=False) + y

    return compile(fn)(random(device, 4, 4))


def test_a_custom_op_sees_writes_in_a_subgraph(device):
    def body(x):
        y = x * 2
        first = hold(y)
        y.add_(1)
        return first + add_held(x)

    def scenario(compile, device):
        x = random(device, 4, grad=True)
        return with_gradients(compile(lambda x: checkpoint(body, x, use_reentrant=False).sin())(x), x)

    assert_plays_alike(scenario, device, backend="fxfuse", options=STRICT)


@pytest.fixture
def store_then_load(device, monkeypatch):
    from tests.support.aliasing_kernel import store_then_load as kernel

    def run(*args, grid, warmup, **kwargs):
        stored, loaded, out, *_ = inspect.signature(kernel.fn).bind(*args, **kwargs).args
        stored.fill_(7)
        out.copy_(loaded)

    if device == "cpu":  # only the launch is stood in for
        monkeypatch.setattr(kernel, "run", run)
    return kernel


@pytest.mark.parametrize("other", [lambda x: x, lambda x: x.view(8)], ids=["itself", "a view"])
def test_a_triton_kernel_reads_what_it_wrote_through_another_pointer(other, store_then_load, device):
    def fn(x):
        y, out = x * 2, torch.empty_like(x)
        store_then_load[(1,)](y, other(y), out, BLOCK=8)
        return out + y

    scenario = lambda compile, device: compile(fn)(random(device, 8))
    assert_plays_alike(scenario, device, backend="fxfuse", options=STRICT)


def test_a_triton_kernel_on_separate_parts_of_a_tensor_stays_compiled(store_then_load, device):
    def fn(x):
        y, out = x * 2 + 1, torch.empty_like(x[0])
        store_then_load[(1,)](y[0], y[1], out, BLOCK=8)
        return out * 2 + y

    scenario = lambda compile, device: compile(fn)(random(device, 2, 8))
    assert assert_plays_alike(scenario, device, backend="fxfuse", options=STRICT).kernels
