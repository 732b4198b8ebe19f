"""The rest of PyTorch. Each scenario runs in eager and compiled, and whatever it returns must agree."""

import contextlib
import copy
import functools
import inspect
import io
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fxfuse
from tests.support import custom_ops as ops
from tests.support.agree import STRICT, watching
from tests.support.scenarios import assert_plays_alike, like_eager, random, with_gradients

DATA_DEPENDENT = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}


def block(device):
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()).to(device)


def wave(x):
    return (x * 2).sin()


# Autograd


@like_eager
def test_autocast_with_a_gradient_scaler(compile, device):
    model, x, scales = nn.Linear(8, 8).to(device), random(device, 4, 8), []
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, 2.0**18)
    loss = compile(lambda x: (model(x).float() ** 2).mean())
    for _ in range(5):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            out = loss(x)
        scaler.scale(out).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    assert scales[0] < 2.0**18 and scales[-2] == scales[-1], "some steps must overflow, and some not"
    return scales, out.half()


@like_eager
def test_checkpoints_replay_dropout(compile, device):
    x, region = random(device, 4, 8, grad=True), lambda x: F.dropout(x @ x.t(), 0.5).sin()
    compiled = compile(lambda x: checkpoint(region, x * 2, use_reentrant=False) + torch.rand_like(x[:, 4:]))
    return with_gradients(compiled(x), x), torch.rand(3, device=device)


@like_eager
def test_a_selective_checkpoint_around_batch_norm(compile, device):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)).to(device), random(device, 4, 8, grad=True)
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    compiled = compile(lambda x: checkpoint(model, x, use_reentrant=False, context_fn=policy).sin())
    return with_gradients(compiled(x), x)


class Counting(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y, total):
        ctx.total = total
        return x * y + 1

    @staticmethod
    def backward(ctx, grad):
        ctx.total.add_(grad.abs().max())
        return grad * torch.rand(8, device=grad.device), None, None


@like_eager
def test_a_function_whose_backward_writes_draws_and_gives_none(compile, device):
    x, y, total = random(device, 8, grad=True), random(device, 8, grad=True), random(device)
    out = compile(lambda x, y, total: Counting.apply(x, y, total).sin())(x, y, total)
    return total.clone(), torch.rand(2, device=device), with_gradients(out, x, y), total


@like_eager
def test_any_gradient_may_arrive_and_the_graph_is_retained(compile, device):
    out = compile(wave)(x := random(device, 4, 8, grad=True))
    gradients = [
        torch._neg_view(random(device, 4, 8)),
        torch._efficientzerotensor((4, 8), device=device),
        random(device, 33)[1:].view(4, 8),
        random(device, 8, 4).t(),
        random(device, 1).expand(4, 8),
    ]
    return [torch.autograd.grad(out, x, each, retain_graph=True)[0].contiguous() + 0 for each in gradients]


@like_eager
def test_hooks_on_modules_gradients_and_saved_tensors(compile, device):
    model, x = block(device), random(device, 4, 8, grad=True)
    model[1].register_forward_hook(lambda module, args, out: out + 1)
    model[0].weight.register_hook(lambda grad: grad / 4)
    pack = lambda t: ops.misaligned(t.t()).t() if t.ndim == 2 else t.clone()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
        out = compile(lambda x: model(x))(x)
    return with_gradients(out, x, *model.parameters())


@like_eager
def test_compiled_autograd(compile, device):
    x, w = random(device, 4, 8, grad=True), random(device, 8, grad=True)
    loss = compile(wave)(x * w).sum()
    with torch._dynamo.compiled_autograd._enable(compile):
        loss.backward()
    return x.grad, w.grad


@like_eager
def test_func_transforms(compile, device):
    loss = lambda x: (x.sin() * x).softmax(-1).square().sum()
    slope = lambda x: torch.func.jvp(lambda x: x.sgn() * x.sin(), (x,), (x * 2,))
    return compile(lambda x: (torch.vmap(torch.func.grad(loss))(x), slope(x)))(random(device, 3, 4))


@like_eager
def test_forward_mode_gradients_are_not_dropped(compile, device):
    compiled, x = compile(wave, fullgraph=False), random(device, 4)
    plain = compiled(x)
    with forward_ad.dual_level():
        return plain, tuple(forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, x * 3))))


@like_eager
def test_views_of_dynamic_sizes_are_made_again_in_the_backward(compile, device):
    w = random(device, 4, 4, grad=True)
    compiled = compile(lambda x, n: wave(x).view(n, -1, 4)[1:, 0] @ w, dynamic=True)
    return [with_gradients(compiled(random(device, 12, 4), n), w) for n in (3, 4)]


# Custom ops and effects


@like_eager
def test_custom_ops_may_give_other_layouts_than_their_fakes(compile, device):
    def fn(x):
        odd = [op(x + 1) for op in (ops.transposing, ops.misaligned, ops.negated)]
        return [wave(y) for y in odd], [y[1:] + 1 for y in odd], ops.transposing(x).view(4, 8)

    whole, parts, viewed = compile(fn)(random(device, 4, 8))
    return [each.contiguous() for each in (*whole, *parts, viewed)]


@like_eager
def test_tensors_that_custom_ops_keep_are_never_overwritten(compile, device):
    def fn(x):
        y = wave(ops.cached(x)) + x
        ops.keeping(y)
        ops.keeping(wave(y))
        x.copy_(y)
        return (y @ y).exp() + 1

    ops.KEPT.clear()
    compiled, x = compile(fn), random(device, 4, 4) / 8
    return compiled(x), compiled(x), x, list(ops.KEPT)


@like_eager
def test_custom_ops_write_to_arguments_views_and_temporaries(compile, device):
    def fn(x, y, z):
        before = wave(x)
        doubled = ops.bump([x[1], z, (temporary := before + 1)[2:]], y)
        return before + x, doubled * z, temporary

    args = random(device, 4, 8), random(device, 8), random(device, 8)
    return compile(fn)(*args), args


@like_eager
def test_strings_and_results_that_are_not_tensors(compile, device):
    def fn(x):
        y, nothing, count = ops.arena(x * 2, "');\nraise SystemExit #é")
        return y * count + 1, nothing

    return compile(fn)(random(device, 4))


@like_eager
def test_prints_keep_their_order(compile, device):
    def fn(x):
        torch._higher_order_ops.print("first '\"\n {}", x * 2 + 1)
        torch._higher_order_ops.print("second {x}", x=x.add_(1))
        return x * 2 + 1

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        return compile(fn)(random(device, 4)), printed.getvalue()


@like_eager
def test_a_failed_assertion_stops_later_writes(compile, device):
    def fn(x, k):
        torch._assert_async(k > 0, "k must be positive")
        return x.mul_(2).add_(1)

    compiled, x = compile(fn), random(device, 4)
    compiled(x, torch.tensor(1))
    with pytest.raises(RuntimeError, match="k must be positive"):
        compiled(x, torch.tensor(0))
    return x


def test_a_users_triton_kernel(device, monkeypatch):
    from tests.support.user_kernel import accumulate

    if device == "cpu":  # only the launch is stood in for
        signature = inspect.signature(accumulate.fn)

        def run(*args, grid, warmup, **kwargs):
            total, x, *_ = signature.bind(*args, **kwargs).args
            total.add_(x)

        monkeypatch.setattr(accumulate, "run", run)

    def fn(total, x):
        before, y = wave(total), wave(x)
        accumulate[(1,)](total, y, 8, BLOCK=8)
        accumulate[(1,)](y, total, 8, BLOCK=8)
        return before + total * y

    def scenario(compile, device):
        total = random(device, 8)
        return compile(fn)(total, random(device, 8)), total

    assert assert_plays_alike(scenario, device, backend="fxfuse", options=STRICT).kernels


# Higher-order ops


@like_eager
def test_cond(compile, device):
    fn = lambda x, p: torch.cond(p > 0, lambda y: y.softmax(-1), torch.cos, (wave(x),)) * x + 1
    compiled, x = compile(fn), random(device, 4, 8, grad=True)
    return [with_gradients(compiled(x, torch.tensor(p, device=device)), x) for p in (1, -1)]


@like_eager
def test_writes_of_what_a_loop_gave_all_happen(compile, device):
    def fn(x, y, n):
        body = lambda i, x, y: (i + 1, x + y, y * 2)
        _, u, v = torch.while_loop(lambda i, *_: i < n, body, (torch.zeros_like(n), x, y))
        flipped = wave(u.flip(0))
        x.copy_(u * 2)
        y.copy_(v)
        return flipped

    compiled, x, y = compile(fn), random(device, 8), random(device, 8)
    return [compiled(x, y, torch.tensor(n, device=device)) for n in (0, 3)], x, y


@like_eager
def test_scan_and_map(compile, device):
    def fn(x):
        carry, steps = scan(lambda carry, row: (carry + row, carry * row), x[0] * 2, x + 1)
        return wave(carry), wave(map_rows(torch.cos, steps * 3))

    return compile(fn)(random(device, 4, 8))


@like_eager
def test_nested_regions(compile, device):
    @torch.compiler.nested_compile_region
    def layer(x):
        return (x @ x).t().softmax(-1) + x

    x = random(device, 4, 4, grad=True)
    return with_gradients(compile(lambda x: wave(layer(layer(x * 2))))(x), x)


@like_eager
def test_flex_attention(compile, device):
    def fn(q, bias):
        bias = wave(bias)
        return wave(flex_attention(q * 2, q, q, lambda score, b, h, i, j: score + bias[j]))

    return compile(fn)(random(device, 1, 2, 16, 16), random(device, 16))


# Kinds of tensor


class Tagged(torch.Tensor):
    pass


@like_eager
def test_subclasses(compile, device):
    compiled = compile(lambda x: wave(x @ x))
    tagged = compiled(random(device, 4, 4).as_subclass(Tagged))
    pair = TwoTensor(random(device, 4, 4), random(device, 4, 4)).requires_grad_()
    (out := compiled(pair)).sum().backward()
    return type(tagged), tagged.as_subclass(torch.Tensor), out.a, out.b, pair.grad.a, pair.grad.b


@like_eager
def test_jagged_tensors(compile, device):
    values, offsets = random(device, 7, 8, grad=True), torch.tensor([0, 3, 7], device=device)
    return with_gradients(
        compile(wave)(torch.nested.nested_tensor_from_jagged(values, offsets)).values(), values
    )


@like_eager
def test_conjugated_and_negated_views(compile, device):
    compiled = compile(lambda z, x: (wave(z.conj().imag), (z * 2).conj(), wave(z.real) + x[1:].sum()))
    z, x = torch.complex(random(device, 4), random(device, 4)), random(device, 4)
    return compiled(z, x), compiled(z.conj(), torch._neg_view(x))


@like_eager
def test_meta_and_fake_tensors(compile, device):
    compiled = compile(lambda x: wave(x)[1:] @ x.t(), fullgraph=False)
    real, meta = compiled(random(device, 4, 8)), compiled(torch.empty(4, 8, device="meta"))
    with FakeTensorMode():
        fake = compiled(torch.empty(4, 8, device=device))
    return real, [(type(each), each.device, each.shape) for each in (meta, fake)]


@like_eager
def test_mixed_devices(compile, device):
    def fn(x, y, step):
        mixed = (x * step.add_(1) + 1).cpu() * y
        return mixed.sin(), wave(mixed.to(device) + mixed.sum())

    x, y, step = random(device, 4, grad=True), random("cpu", 4, grad=True), torch.tensor(2.0)
    return with_gradients(compile(fn)(x, y, step), x, y), step


# Arguments and results


@like_eager
def test_repeated_and_non_tensor_arguments_and_results(compile, device):
    def fn(a, b, n, text):
        c = a * b + n
        return c, c, a, c.detach(), c[0], None, n + 1, text, a.shape, {"key": c.t()}

    compiled, x = compile(fn), random(device, 4, 4, grad=True)
    outs = [compiled(x, x, 2, "text"), compiled(x, x.detach() + 1, 3, "text")]
    return with_gradients(outs, x), [
        (o[0] is o[1], o[2] is x, o[3] is o[0], o[4]._base is o[0]) for o in outs
    ]


@like_eager
def test_constants_are_fresh_on_each_call(compile, device):
    def fn(x):
        own, returned = (torch.tensor([1.0, 2, 3, 4], device=x.device) for _ in range(2))
        return own.add_(x) * torch.tensor(2.5), returned

    compiled, x = compile(fn), random(device, 4)
    return [each.add_(1) for each in compiled(x)], compiled(x)


@like_eager
def test_symbolic_floats_and_booleans(compile, device):
    def fn(x):
        n = x.size(0)
        factors = n / 3, n > 4, math.sqrt(n), max(n, 5) ** 2, -n % 3, round(n / 3), int(n * -0.6), 2**n
        return [x * factor + 1 for factor in factors], n / 2, n > 4

    compiled = compile(fn, dynamic=True)
    return [compiled(random(device, n)) for n in (3, 6, 9)]


@like_eager
def test_numbers_and_sizes_read_from_tensors(compile, device):
    def fn(x, sizes):
        any_large, most = (x > 1).any().item(), x.detach().max().item()
        return [wave(part) for part in (x * most).split(sizes.tolist())], x * 2 + any_large, any_large

    compiled, x = compile(fn), random(device, 6, grad=True)
    with torch._dynamo.config.patch(DATA_DEPENDENT):
        return [with_gradients(compiled(x, torch.tensor(sizes)), x) for sizes in ([2, 4], [0, 6])]


@like_eager
def test_as_strided_at_changing_offsets(compile, device):
    fn = lambda x: (wave(x.as_strided((3, 3), (2, 1))), wave(x.as_strided((4,), (5,), 2)), x[1:])
    compiled, base = compile(fn), random(device, 64)
    return [compiled(base[start : start + 8]) for start in (0, 3, 16)]


@like_eager
def test_arguments_that_are_given_other_memory(compile, device):
    def fn(x, y, z, copied):
        old, new = wave(x), wave(z)
        copied.copy_(new)
        x.data, y.data = new, wave(z)
        return wave(z + 1) @ z + x + old

    args = [random(device, 4, 4) for _ in range(4)]
    return compile(fn)(*args), args


@like_eager
def test_resizing(compile, device):
    def fn(x):
        y = x * 2 + 1
        x.untyped_storage().resize_(0)
        return wave(y.resize_(3, 2))

    x = random(device, 4, 4)
    return compile(fn, fullgraph=False)(x), x.untyped_storage().size()


@like_eager
def test_written_arguments_may_overlap_differently_on_each_call(compile, device):
    def fn(a, b):
        between = b + a.mul_(2)
        return between * b.add_(a.flip(0))

    compiled, seen = compile(fn), []
    for starts in [(0, 8), (0, 2), (3, 3)], [(0, 2), (0, 1), (3, 5), (0, 8)]:
        torch.compiler.reset()
        for i, j in starts:
            x = random(device, 16)
            seen += [compiled(x[i : i + 6], x[j : j + 6]), x]
    return seen


@like_eager
def test_a_written_argument_may_come_to_overlap_a_parameter_or_a_buffer(compile, device):
    model, seen = nn.BatchNorm1d(6, device=device).requires_grad_(False).eval(), []
    compiled = compile(lambda x: x.mul_(2).add_(1) * model.weight + model.running_var.add_(x))
    for x in random(device, 6), model.weight.detach(), model.running_var[:], random(device, 6):
        seen += [compiled(x), x.clone()]
    return seen


@like_eager
def test_parts_of_a_flat_buffer_may_come_to_overlap(compile, device):
    compiled, flat = compile(lambda a, b: a.mul_(2).add_(1) + b, dynamic=True), random(device, 32)
    return [compiled(flat[:n], flat[8 : 8 + n]) for n in (6, 8, 12, 7)], flat


@like_eager
def test_written_subclasses_may_come_to_overlap(compile, device):
    compiled = compile(lambda a, b: a.mul_(2).add_(1) + b)
    x, y, z, w = (random(device, 6) for _ in range(4))
    results = [compiled(TwoTensor(x, y), TwoTensor(each, w)) for each in (z, x[:])]
    return [(each.a, each.b) for each in results], x


def test_a_view_is_returned_beside_written_arguments_that_overlap(device):
    def scenario(compile, device):
        fn = compile(lambda a, b, c: (a[:, 1:].sub_(1).sum(), b.split(1)[-1], c[1:]))
        x, y = random(device, 2, 3), random(device, 2, 3)
        return fn(x, y, x.flatten()[1:]), x, y

    assert_plays_alike(scenario, device, backend="fxfuse", options=STRICT)


@like_eager
def test_in_place_ops_keep_a_permuted_layout(compile, device):
    def fn(x, index):
        a, b, c, d = (x * n for n in range(2, 6))
        c.t().contiguous().t().tril_()
        return a.index_copy_(1, index, x), b.masked_fill_(x > 0, 1), c.cumsum_(0), d[1:].triu_(), d

    x = random(device, 5, 4).t().requires_grad_()
    return with_gradients(compile(fn)(x, torch.arange(5, device=device).flip(0)), x)


@like_eager
def test_a_view_as_a_dtype_has_no_gradient(compile, device):
    return compile(lambda x: ((y := x.sum(1)), y[1:].view(y.dtype)))(random(device, 4, 8, grad=True))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: ((y := x * 2 + 1), y.detach()[1:]),
        lambda x: ((y := x**2), y[1:], y.t()),
        lambda x: ((y := x**2), y[:1, 1:].copy_(y[:1, :-1] + 1).flatten()),
    ],
)
def test_returned_views_have_a_gradient_unless_detached(fn, device):
    def scenario(compile, device):
        return compile(fn)(random(device, 4, 8, grad=True))

    assert assert_plays_alike(scenario, device, backend="fxfuse", options=STRICT).kernels


@pytest.mark.parametrize(
    "write",
    [
        lambda x, y: x.unfold(0, 1, 2)[1:].add_(1),
        lambda x, y: (x * 2).expand(3, 8).masked_fill_(x > 0, 2) + x.expand(2, 8)[0].mul_(2),
        lambda x, y: torch.stack([x.detach().copy_(y * 2), x]),
        lambda x, y: torch.stack([x.view(x.dtype).copy_(y * 2), x]),
    ],
)
def test_writes_through_views_that_tracing_cannot_invert(write, device):
    def scenario(compile, device):
        x, y = random(device, 8), random(device, 8, grad=True)
        return with_gradients([compile(write)(x, y), y * 1], y), x

    assert_plays_alike(scenario, device, backend="fxfuse", options=STRICT)


@like_eager
def test_the_backward_sees_arguments_as_they_were(compile, device):
    def fn(x, hidden, state):
        out = (x + state).sin() + hidden.mul_(x.cos())
        state.add_(1)
        return out

    compiled, x, state = compile(fn), random(device, 8, grad=True), random(device, 8)
    return with_gradients([compiled(x, x * 1, state) for _ in range(2)], x), state


@like_eager
def test_autograd_notices_a_kernels_write(compile, device):
    product = (x := random(device, 8)) * random(device, 8, grad=True)
    compile(lambda x: x.mul_(2).add_(1))(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
    return x


# Callers


@like_eager
def test_threads_with_differently_aligned_arguments(compile, device):
    # In torch 2.11, `fullgraph` sets a flag for the whole process, which threads leave set.
    compiled = compile(lambda x: (wave(x) @ x.t()).softmax(-1), fullgraph=False)
    batches = [random(device, 40)[n % 5 :][:32].view(4, 8) for n in range(12)]
    compiled(batches[0])  # torch 2.11 refuses a call while another thread traces
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(compiled, batches))


@like_eager
def test_a_compiled_model_is_copied_and_saved(compile, device):
    model, x = compile(block(device)), random(device, 4, 8)
    before, twin = model(x), copy.deepcopy(model)
    nn.init.ones_(next(twin.parameters())[0])
    torch.save(model, file := io.BytesIO())
    return before, twin(x), torch.load(io.BytesIO(file.getvalue()), weights_only=False)(x), model(x)


def test_a_function_that_switches_streams_is_left_to_eager(device):
    if device == "cpu":
        pytest.skip("needs streams")
    side, x = torch.cuda.Stream(), random(device, 4, 4)

    def fn(x):
        with torch.cuda.stream(side):
            return (x * 2).sin()

    torch.cuda.synchronize()
    with watching() as built:
        inside = torch.compile(fn, backend="fxfuse")(x)
    assert not built.kernels
    with watching() as built, torch.cuda.stream(side):
        outside = torch.compile(wave, backend="fxfuse")(x)
    assert built.kernels
    side.synchronize()
    torch.testing.assert_close([inside, outside], [wave(x)] * 2)


def test_other_devices_than_the_current_one(device):
    if device == "cpu" or torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def scenario(compile, device):
        x, y = random("cuda:1", 4, 8, grad=True), random("cuda:0", 8, grad=True)
        out = compile(lambda x, y: wave(wave(wave(x).to(y.device) + y).to(x.device)))(x, y)
        return with_gradients(out, x, y), torch.cuda.current_device()

    assert assert_plays_alike(scenario, device, backend="fxfuse", options=STRICT).kernels


def test_explain_follows_the_branch_that_the_data_takes():
    def fn(x):
        y = wave(x)
        if x.sum() > 0:
            return (y + 1).relu()
        return y.exp() * 2

    for sign, taken, other in (1, "relu", "exp"), (-1, "exp", "relu"):
        fused = {op for kernel in fxfuse.explain(fn, (sign * torch.ones(8),)).kernels for op in kernel.ops}
        assert {"sin", taken} <= fused and other not in fused


def test_explain_takes_fake_cuda_tensors():
    with FakeTensorMode():
        x, w = torch.empty(64, 32, device="cuda"), torch.empty(32, 32, device="cuda")
    report = fxfuse.explain(lambda x, w: wave(x @ w).softmax(-1), (x, w))
    assert len(report.kernels) == 1 and [call.op for call in report.eager_calls] == ["aten.mm.default"]
