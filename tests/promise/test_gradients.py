"""The backward against eager's: its dtypes, the gradients that it leaves out, and the memory it touches."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import fxfuse
from fxfuse.runtime import graph_cache
from tests.support.agree import STRICT, watching

READ = graph_cache.GraphCacheEntry.read


def compiled(fn, dynamic=None, **options):
    return torch.compile(fn, backend="fxfuse", fullgraph=True, dynamic=dynamic, options=STRICT | options)


def assert_like_eager(scenario, fn, dynamic=None, **options):
    """`scenario` takes the function, plain or compiled."""
    torch.manual_seed(0)
    want = scenario(fn)
    torch.manual_seed(0)
    with watching() as built:
        got = scenario(compiled(fn, dynamic, **options))
    assert_close(got, want, rtol=1e-4, atol=1e-5, equal_nan=True)
    assert built.kernels or options.get("fuse") is False
    return built


def leaf(device, *shape):
    return torch.randn(shape, device=device, requires_grad=True)


# Autocast


def test_a_float32_region_under_autocast_has_a_float32_backward(device):
    def fn(x, w, v):
        with torch.autocast(device, enabled=False):
            exact = (x @ w) * 2
        return exact.sum() + (x @ v).sum()

    def scenario(fn):
        x, v = leaf(device, 1, 2), leaf(device, 2, 2)
        with torch.autocast(device, dtype=torch.float16):
            loss = fn(x, torch.full((2, 2), 40000.3, device=device), v)
        return torch.autograd.grad(loss, [x, v])

    assert_like_eager(scenario, fn)


# Outputs with no gradient


class Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        return a * 2, b * 3

    @staticmethod
    def backward(ctx, first, second):
        return first * 2, second * 3 + 1


class IgnoresItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x + 1

    @staticmethod
    def backward(ctx, _):
        return ctx.saved_tensors[0].cos()


def heads(a, b, c):
    hidden = (a @ b.t()).tanh()
    return hidden, (hidden @ c).sum(), (a - a).sqrt()


def joined(a, b, c):
    left, right = (a * b).split([1, 3], 1)
    spread, mean = torch.var_mean((c - c) * b, 0)
    return left.exp(), right.t()[1:], spread.sqrt(), mean


def detached_from_the_incoming(a, b, c):
    return a.sin() ** 0, IgnoresItsGradient.apply(b * 2), *Pair.apply(c, a)


def written_and_viewed(a, b, c):
    a.mul_(b)
    product = checkpoint(lambda x: F.dropout(x * x, 0.5).sqrt(), c, use_reentrant=False)
    return product[0], product.t(), b * 2, b.view(-1)


@torch.compiler.nested_compile_region
def region(a, b):
    return a * 2, (b * 0).sqrt()


def in_regions(a, b, c):
    return *region(a, b), region(c, b)[0]


def every_choice_of_outputs(device, rows=3):
    """A scenario: the gradients from each output alone, from all but each, and from all, on one graph."""

    def scenario(fn):
        leaves = [leaf(device, rows, 4) for _ in range(3)]
        written = leaves[0].clone()
        outputs = fn(written, *leaves[1:])
        roots = [*outputs, *[written][: written._version]]
        seeds = [torch.randn(each.shape, device=device) for each in roots]
        counts = 1, len(roots) - 1, len(roots)
        choices = [each for count in counts for each in itertools.combinations(zip(roots, seeds), count)]
        gradients = lambda chosen, given: torch.autograd.grad(chosen, leaves, given, True, allow_unused=True)
        return [gradients(*zip(*choice)) for choice in choices]

    return scenario


@pytest.mark.parametrize("fn", [heads, joined, detached_from_the_incoming, written_and_viewed, in_regions])
@pytest.mark.parametrize("fuse", [True, False])
def test_an_unused_output_contributes_what_it_does_in_eager(fn, fuse, device):
    assert_like_eager(every_choice_of_outputs(device), fn, fuse=fuse)


def test_no_zeros_are_made_or_read_for_an_unused_output(device):
    def fn(x, w):
        logits = x @ w
        return logits.square().mean(), logits

    def scenario(fn):
        x, w = leaf(device, 8, 4), leaf(device, 4, 16)
        fn(x, w)[0].backward()  # which plans it
        loss, _ = fn(x, w)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loss.backward()
        assert "aten::zeros" not in {event.name for event in profile.events()}
        return x.grad, w.grad

    program = assert_like_eager(scenario, fn).plans[-1].program
    assert [value.sizes for value in program.graph.inputs if "tangent" in value.name] == [()]
    assert [call.origin.op for call in program.commands if hasattr(call, "origin")] == ["mm", "mm"]


@pytest.mark.parametrize("unit_stride", [1, 6, 24, 1000])
def test_a_gradient_is_not_copied_for_the_stride_of_a_single_row(unit_stride, device):
    x = torch.randn(1, 4, 6, device=device, requires_grad=True)
    fn = lambda x: (x * 2).transpose(1, 2).relu()
    incoming = torch.randn(24, device=device).as_strided((1, 6, 4), (unit_stride, 1, 6))
    output = compiled(fn, fuse=False)(x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = torch.autograd.grad(output, x, incoming)
    copies = [event for event in profile.events() if event.name == "aten::copy_"]
    assert not [event for event in copies if event.cpu_parent.name == "CompiledFunctionBackward"]
    assert_close(got, torch.autograd.grad(fn(x), x, incoming), atol=0, rtol=0)


def test_an_unused_head_gets_no_gradient_across_a_graph_break(device):
    def fn(a, b):
        head = (b * 0).sqrt()
        torch._dynamo.graph_break()
        return a * 2, head * 3

    a, b = leaf(device, 3), leaf(device, 3)
    torch.compile(fn, backend="fxfuse", options=STRICT)(a, b)[0].sum().backward()
    assert a.grad.tolist() == [2, 2, 2] and b.grad is None


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_warm_start_leaves_out_outputs_that_no_earlier_start_did(dynamic, device, monkeypatch):
    monkeypatch.setattr(graph_cache.GraphCacheEntry, "read", READ)

    def start(used):
        def scenario(fn):
            found = []
            for rows in (3, 7)[: 1 + dynamic]:
                leaves = [leaf(device, rows, 4) for _ in range(3)]
                found += torch.autograd.grad(fn(*leaves)[used].sum(), leaves, allow_unused=True)
            return found

        torch.compiler.reset()
        torch.manual_seed(0)
        want = scenario(joined)
        torch.manual_seed(0)
        with watching() as built:
            assert_close(scenario(compiled(joined, dynamic)), want)
        return {plan.program.name for plan in built.plans}

    assert [start(0), start(1), start(0), start(1)] == [{"forward", "backward"}, {"backward"}, set(), set()]


def test_an_unused_subclass_output_gives_none(device):
    def scenario(fn):
        pair = lambda: TwoTensor(
            torch.randn(3, device=device), torch.randn(3, device=device)
        ).requires_grad_()
        leaves = [pair(), pair(), leaf(device, 3)]
        found = []
        for output in fn(*leaves):
            found += torch.autograd.grad(output, leaves, output.detach(), True, allow_unused=True)
        return [(each.a, each.b) if isinstance(each, TwoTensor) else each for each in found]

    assert_like_eager(scenario, lambda a, b, c: (a * 2, b.sin(), c.exp()))


def test_compiled_autograd_accepts_an_unused_output():
    x = torch.ones(3, requires_grad=True)
    used, _ = torch.compile(lambda x: (x * 2, x.sin()), backend="fxfuse")(x)
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph):
        used.sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("training", [False, True])
def test_an_unused_cond_still_draws(training, device):
    def fn(x, w):
        torch.cond(x.sum() > 0, lambda x: x + torch.rand_like(x), lambda x: x * 2, (x,))
        return (x * w).sin() + torch.rand_like(x)

    def scenario(fn):
        w = leaf(device, 3).requires_grad_(training)
        result = fn(torch.ones(3, device=device), w)
        return result, training and torch.autograd.grad(result.sum(), w), torch.rand(1, device=device)

    assert_like_eager(scenario, fn)


# What the backward reads


def reads_neither(w, scaled, added, column, spread, kept, copied):
    """Eager's backward reads no argument but `w`, and no result."""
    shifted = w * 2 + 1
    parts = [
        scaled / 2 * w,
        F.gelu(added + w),
        column.float() * w,
        (spread + 1) * w,
        torch.where(kept > 0, w, 0),
        (copied * 1) * w,
        (shifted * 3).sin(),
    ]
    return sum(parts).sum(), shifted


@pytest.mark.parametrize(("fuse", "dynamic"), [(True, False), (True, True), (False, False)])
def test_arguments_and_results_may_be_refilled_before_the_backward(fuse, dynamic, device):
    def scenario(fn):
        w = leaf(device, 5, 6)
        column = torch.randint(9, (6, 8), dtype=torch.uint8, device=device)[1:, 1:7]
        spread = torch.randn(6, device=device).expand(5, 6)
        scaled, added, kept, copied = (torch.randn(5, 6, device=device) for _ in range(4))
        loss, result = fn(w, scaled, added, column, spread, kept, copied)
        for each in (scaled, added, column, spread[0], kept, copied, result):
            each.data.fill_(7)  # as through NumPy, autograd is not told
        return torch.autograd.grad(loss, w)

    assert_like_eager(scenario, reads_neither, dynamic, fuse=fuse)


def test_an_argument_that_only_an_unused_result_needs_may_be_refilled(device):
    def scenario(fn):
        w, x = leaf(device, 5, 6), torch.randn(5, 6, device=device)
        _, loss = fn(w, x)
        x.data.fill_(7)
        return torch.autograd.grad(loss, w)

    assert_like_eager(scenario, lambda w, x: (w * x, (w + x).sin().sum()))


def refilling_the_second_row(device):
    def scenario(fn):
        w, x = leaf(device, 6), torch.randn(2, 6, device=device)
        loss, result = fn(w, x)
        x.data[1].fill_(7)
        result.data[1].fill_(7)
        return torch.autograd.grad(loss, w)

    return scenario


def reads_the_first_rows(w, x):
    result = (x * 3).cumsum(1)
    return (x[0] * w + (x[1] + w).sin() + result[0] * w + (result[1] + w).cos()).sum(), result


def copies_the_second_row(w, x):
    return (x[0] * w + (x[1] * 1) * w).sum(), x + 1


@pytest.mark.parametrize("fn", [reads_the_first_rows, copies_the_second_row])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_slice_may_be_refilled_although_the_backward_reads_another(fn, dynamic, device):
    assert_like_eager(refilling_the_second_row(device), fn, dynamic)


@pytest.mark.parametrize("fn", [reads_the_first_rows, lambda w, x: ((x + w).sin().sum(), x * 2)])
def test_an_argument_may_be_refilled_under_a_memory_budget(fn, device):
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        assert_like_eager(refilling_the_second_row(device), fn)


def test_a_rule_may_fire_where_the_base_of_a_split_is_written_to(device):
    def fn(x):
        base = x * 1 + 1
        swapped = torch.cat(base.chunk(2, 1)[::-1], 1)
        base[1:].copy_(base[:-1] + 1)
        return (swapped * base).sum()

    assert_like_eager(lambda fn: torch.autograd.grad(fn(x := leaf(device, 3, 4)), x), fn)


def saved_bytes(fn, *args, **options):
    """Beyond the arguments and the one result."""
    return fxfuse.explain(fn, args, backward=True, options=options).programs[0].kept_bytes - args[-1].nbytes


def test_the_smaller_of_a_copy_and_a_computed_value_is_saved():
    w = torch.empty(512, 512, device="meta", requires_grad=True)
    pixels, wide = w.detach().to(torch.uint8), w.detach().double()
    assert saved_bytes(lambda x, w: x / 255 * w, pixels, w) == pixels.nbytes
    assert saved_bytes(lambda x, w: x.float() * w, wide, w) == w.nbytes
    assert saved_bytes(lambda x, w: x / 255 * w, pixels, w, numerics="fast") == 0
    read_by_eager = w.detach().clone().requires_grad_()
    assert saved_bytes(lambda x, w: (x * w).sin().cos() * 1, read_by_eager, w) == 0


# What the backward writes


@torch.library.custom_op("fxfuse_tests::logged", mutates_args=())
def logged(x: torch.Tensor) -> torch.Tensor:
    LOGGED.append(x.data_ptr())
    return x.sum()


LOGGED = []
logged.register_fake(lambda x: x.sum())


@pytest.mark.parametrize("seen", ["never", "returned", "viewed", "custom op", "hooks", "grad_fn"])
def test_the_backward_reuses_only_memory_that_nobody_has_seen(seen, device):
    def fn(x, w, b):
        product = x @ w
        shown = {"returned": lambda: product, "viewed": lambda: product.detach()[1:]}
        shown["custom op"] = lambda: logged(product.detach())
        return (product.detach() * b).sum(), *([shown[seen]()] if seen in shown else [])

    x, w, b = torch.randn(8, 8, device=device), torch.randn(8, 8, device=device), leaf(device, 8, 8)
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t)
    with hooks if seen == "hooks" else contextlib.nullcontext(), watching() as built:
        loss = compiled(fn)(x, w, b)[0]
    if seen == "grad_fn":
        assert loss.grad_fn.saved_tensors
    with pytest.MonkeyPatch.context() as patch:
        asked, holders = [], fxfuse._compat.ownership._holders
        patch.setattr(fxfuse._compat.ownership, "_holders", lambda t: asked.append(1) or holders(t))
        loss.backward()
    assert_close(b.grad, x @ w)
    assert built.kernels and bool(asked) == (seen == "never")


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.total.add_(gradient)
        return gradient * 2, None


def test_a_write_in_the_backward_is_noticed_by_a_node_that_saved_the_tensor(device):
    fn = compiled(lambda x, total: Counted.apply(x, total))
    x, total = leaf(device, 3), torch.ones(3, device=device)
    with watching() as built:
        (fn(x, total) + fn(x, total)).sum().backward()
    assert total.tolist() == [3, 3, 3] and not built.eager_calls
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        fn(x * total, total).sum().backward()


class Averaged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, average):
        ctx.average = average
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        ctx.average.mul_(0.5).add_(gradient + torch.rand(3, device=gradient.device))
        ctx.average[1:].add_(1)
        return gradient * 2, None


def test_the_custom_backward_of_an_unused_output_neither_writes_nor_draws(device):
    def scenario(fn):
        x, averages, found = leaf(device, 3), [torch.ones(3, device=device) for _ in range(2)], []
        for used in range(3):
            fn(x, *averages)[used].sum().backward()
            found += [torch.stack(averages), torch.rand(1, device=device)]
        return found

    assert_like_eager(scenario, lambda x, a, b: [Averaged.apply(x, each) for each in (a, a, b)])


def test_a_second_derivative_is_refused_and_not_left_out(device):
    x, w = leaf(device, 3), leaf(device, 3)
    (slope,) = torch.autograd.grad(compiled(lambda x, w: (x + w).sin().sum())(x, w), x, create_graph=True)
    assert_close(slope, (x + w).cos())
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(slope.square().sum() + w.sum(), w)


def test_a_second_derivative_is_refused_for_a_tensor_that_is_no_leaf(device):
    hidden = leaf(device, 3) * 2
    loss = compiled(lambda x: (x + 1).exp().sum())(hidden * 3)
    (slope,) = torch.autograd.grad(loss, hidden, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(slope.sum() + hidden.sum(), hidden)
