import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import fxfuse
from benchmarks.models import MODELS
from benchmarks.patterns import checkpointed_loss
from fxfuse.schedule.arena import place
from tests.support.agree import assert_agrees, assert_same, observe, watching

MODES = ["naive", "reuse", "arena"]


def without_kernels(fn):
    return torch.compile(fn, backend="fxfuse", options={"fuse": False})


def network(x, w):
    for _ in range(3):
        x = x + F.gelu(F.layer_norm(x, x.shape[-1:]) @ w) * 2
    return x, (x @ w).t()[1:]


def chain(x):
    return 0.5 * x * (1 + torch.tanh(0.79 * (x + 0.044 * x * x * x)))


def arguments(device="cpu", rows=16, grad=False):
    return tuple(
        torch.randn(n, 32, device=device, dtype=torch.float64, requires_grad=grad) for n in (rows, 32)
    )


@pytest.mark.parametrize("memory", MODES)
@pytest.mark.parametrize("grad", [False, True])
def test_every_mode_gives_eagers_results(memory, grad, device):
    assert_agrees(network, [arguments(device, grad=grad)] * 2, options={"memory": memory}, eager={"mm"})
    args = arguments(grad=grad)
    assert_same(
        observe(torch.compile(network, backend="fxfuse", options={"memory": memory}), args),
        observe(network, args),
    )


@pytest.mark.parametrize("memory", MODES)
def test_a_later_call_leaves_earlier_results_alone(memory):
    compiled = torch.compile(network, backend="fxfuse", options={"memory": memory})
    first = compiled(*(args := arguments()))
    compiled(*arguments())
    torch.testing.assert_close(first, network(*args))
    assert all(t.untyped_storage().nbytes() == args[0].nbytes for t in first)


def measured_peak(fn, args):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        result = fn(*args)
    events = sorted(
        (e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"),
        key=lambda e: e.start_ns(),
    )
    del result
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize("memory", MODES)
@pytest.mark.parametrize("interpret", [False, True])
def test_peak_bytes_is_what_is_allocated(memory, interpret, interpreter):
    args = arguments(rows=2048)
    compiled = torch.compile(network, backend="fxfuse", options={"memory": memory, "interpret": interpret})
    with watching() as built:
        compiled(*args)
    assert measured_peak(compiled, args) == pytest.approx(built.plans[0].program.peak_bytes, rel=0.02)


def test_an_eager_chain_runs_in_place():
    x = torch.randn(512, 512)
    compiled = without_kernels(chain)
    assert torch.equal(compiled(x), chain(x))
    assert measured_peak(compiled, (x,)) <= 2.01 * x.nbytes < measured_peak(chain, (x,))


def test_a_kernel_overwrites_an_operand_that_dies_in_it():
    x = torch.empty(512, 512, device="meta")
    peak = lambda fn, **options: fxfuse.explain(fn, (x,), options=options).peak_bytes // x.nbytes
    assert (peak(lambda x: chain(x @ x)), peak(lambda x: chain(x @ x), memory="naive")) == (1, 2)
    assert peak(lambda x: (y := x @ x) * 2 + y.t()) == 2


def test_a_matmul_accumulates_in_place():
    fn = lambda x, w: (torch.addmm(x @ w, x, w), torch.addmm(y := x @ w.t(), y, w))
    with watching() as built:
        torch.testing.assert_close(torch.compile(fn, backend="fxfuse")(*(args := arguments())), fn(*args))
    assert list(map(str, built.plans[0].program.destinations.values())) == ["aten.addmm_.default"]


def eager_ops(fn, *args):
    """Those that run with no kernels, once the results are known to be eager's."""
    with watching() as built:
        got = observe(without_kernels(fn), copy.deepcopy(args))
    assert_same(got, observe(fn, copy.deepcopy(args)), exact=True)
    return [call.origin.op for call in built.plans[0].program.commands]


def test_a_copy_is_dropped_unless_a_write_or_the_caller_could_tell():
    x, w = arguments()
    assert eager_ops(lambda x, w: (x.clone() @ w).clone(), x, w) == ["mm"]
    assert eager_ops(lambda x, w: ((y := x @ w), y.clone(), w.clone().t()), x, w) == ["mm", "clone", "clone"]
    assert "clone" in eager_ops(
        lambda x, w: (old := x.clone(), x.zero_(), x.copy_(old.flip(0)), old)[3], x, w
    )


def test_a_channels_last_group_norm_is_not_copied():
    image = torch.randn(2, 8, 16, 16).contiguous(memory_format=torch.channels_last)
    fn = lambda x: F.silu(F.group_norm(x, 2))
    assert eager_ops(fn, image) == ["native_group_norm", "silu"]
    assert measured_peak(without_kernels(fn), (image,)) < 2 * image.nbytes


def test_eager_calls_update_an_argument_in_place():
    def fn(cache, new, rows):
        cache.mul_(2).add_(1)
        cache[rows] = new
        cache[3:5] = new * 2
        return cache.sum(0)

    args = torch.randn(4096, 32), torch.randn(2, 32), torch.tensor([7, 1])
    assert eager_ops(fn, *args) == ["scale", "add", "index_put", "scale", "copy", "sum"]
    assert measured_peak(without_kernels(fn), args) < args[0].nbytes / 10


def test_a_loss_in_chunks_holds_one_chunk_at_a_time():
    def loss(x, w, targets):
        chunks = zip(x.chunk(8), targets.chunk(8))
        return sum(F.cross_entropy((rows @ w).float(), wanted, reduction="sum") for rows, wanted in chunks)

    x, w = (torch.empty(size, dtype=torch.bfloat16, device="meta") for size in [(8192, 512), (512, 32000)])
    report = fxfuse.explain(loss, (x, w, torch.empty(8192, dtype=torch.int64, device="meta")))
    assert report.peak_bytes < 1.1 * 1024 * 32000 * 2


@pytest.mark.parametrize("fuse", [True, False])
def test_commands_are_reordered_to_lower_the_peak(fuse):
    def fn(x, weights):
        products = [x @ w for w in weights]
        return sum(product.relu().sum() for product in products)

    x, *weights = (torch.empty(512, 512, device="meta") for _ in range(6))
    assert fxfuse.explain(fn, (x, weights), options={"fuse": fuse}).peak_bytes < 1.1 * x.nbytes


def test_a_large_output_from_small_operands_is_made_after_the_peak(device):
    def fn(column, row, x, wide):
        return column @ row, ((x @ wide) @ wide.t()).relu() * 2

    shapes = (128, 1), (1, 512), (128, 32), (32, 512)
    args = tuple(torch.randn(shape, device=device, dtype=torch.float64) for shape in shapes)
    (plan,) = assert_agrees(fn, args, eager={"mm"}).plans
    assert plan.program.peak_bytes < 1.25 * (args[0] @ args[1]).nbytes


def test_a_checkpointed_loss_of_a_few_megabytes_peaks_below_eager():
    x, head = torch.randn(256, 64, requires_grad=True), torch.randn(16384, 64, requires_grad=True)
    args = x, head, torch.randint(16384, (256,))
    compiled = torch.compile(checkpointed_loss, backend="fxfuse", options={"on_error": "raise"})
    step = lambda fn: torch.autograd.grad(fn(*args), (x, head))
    step(compiled)
    assert measured_peak(step, [compiled]) < measured_peak(step, [checkpointed_loss])


def test_a_slice_is_taken_early_where_the_whole_would_be_held_at_the_peak(device):
    def fn(x, wide, w):
        skip = (x @ wide)[:, :32].tanh()
        return skip * (((x @ w) @ wide) @ wide.t())

    x, w = arguments(device, rows=256)
    wide = torch.randn(32, 512, device=device, dtype=torch.float64)
    (plan,) = assert_agrees(fn, (x, wide, w), eager={"mm"}).plans
    assert plan.program.peak_bytes < 1.25 * 16 * x.nbytes


def test_a_large_value_from_small_ones_is_written_again_for_the_backward():
    def fn(x, positions):
        return (positions[:, None] >= positions).float() @ x

    args = torch.empty(1024, 8, device="meta", requires_grad=True), torch.empty(1024, device="meta")
    forward, backward = fxfuse.explain(fn, args, backward=True).programs
    assert forward.kept_bytes < 1 << 20 < backward.peak_bytes


def test_a_kernel_that_is_split_into_uneven_chunks_overwrites_its_operand():
    def fn(x, w):
        return (y := (x @ w).relu()), y.sum(0)

    x, w = torch.empty(25216, 3072, device="meta"), torch.empty(3072, 3072, device="meta")
    assert fxfuse.explain(fn, (x, w)).peak_bytes < 1.05 * x.nbytes


def test_producers_write_straight_into_a_cat_and_an_argument():
    x = torch.empty(512, 512, device="meta")
    joined = fxfuse.explain(lambda x: torch.cat([x.sin(), x.cos()]), (x,))
    assert (joined.launches, joined.bytes_moved, joined.peak_bytes) == (1, 3 * x.nbytes, 2 * x.nbytes)
    updated = fxfuse.explain(lambda x: x.copy_(chain(x)).sum(1), (x,))
    assert updated.launches == 1 and updated.peak_bytes == 512 * 4 and "in-out" in str(updated.program)


def test_a_second_backward_sees_what_the_first_did(device):
    args = arguments(device, grad=True)
    loss = torch.compile(network, backend="fxfuse", options={"interpret": True})(*args)[0].sum()
    first = torch.autograd.grad(loss, args, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, args)))


def test_a_backward_overwrites_a_saved_tensor_only_if_nothing_else_holds_it(interpreter):
    fn = torch.compile(lambda x, w: (x @ w).sin().sum(), backend="fxfuse", options={"interpret": True})
    x, w = arguments(rows=2048)
    step = lambda **keywords: torch.autograd.grad(fn(x, w), w, **keywords)
    w.requires_grad_()
    torch.testing.assert_close(step(), want := torch.autograd.grad((x @ w).sin().sum(), w))
    assert (
        measured_peak(step, ())
        < 1.1 * x.nbytes
        < 2 * x.nbytes
        <= measured_peak(lambda: step(retain_graph=True), ())
    )
    held = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: held.append((t.detach(), t.clone())) or t, lambda t: t
    ):
        torch.testing.assert_close(step(), want)
    assert held and all(torch.equal(*pair) for pair in held)


def test_the_arena_never_overlaps_live_intervals():
    draw = random.Random(0)
    intervals = [
        (first := draw.randrange(50), first + draw.randrange(9), draw.randrange(1, 9000)) for _ in range(200)
    ]
    offsets, total = place(intervals)
    for (a, at), (b, other) in itertools.combinations(zip(intervals, offsets), 2):
        assert a[1] < b[0] or b[1] < a[0] or at + a[2] <= other or other + b[2] <= at
    assert all(at % 512 == 0 and at + interval[2] <= total for interval, at in zip(intervals, offsets))


@pytest.mark.parametrize("name", ["llama_b16", "resnet_b128", "bert_b32_train"])
def test_the_arena_is_within_a_tenth_of_the_largest_live_total(name):
    model = MODELS[name]
    for program in fxfuse.explain(
        *model.make("meta"), backward=model.train, options={"memory": "arena"}
    ).programs:
        inside = [each for each in program.allocations if each.offset is not None]
        live = lambda at, inside=inside: sum(
            {
                each.offset: -(-each.nbytes // 512) * 512 for each in inside if each.first <= at <= each.last
            }.values()
        )
        assert inside and program.arena_bytes <= 1.1 * max(map(live, range(len(program.commands))))
