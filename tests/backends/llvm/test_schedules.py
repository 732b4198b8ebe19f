"""Every schedule and kind of access, on every instruction set, with nothing to spare around a buffer."""

import copy
import math
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from fxfuse.backends.llvm import jit
from fxfuse.backends.llvm.cpu import AVX512, NEON
from fxfuse.backends.llvm.tiling import TURNED_COLUMNS
from fxfuse.ir.steps import volume
from tests.support.agree import STRICT, assert_agrees, assert_same, fusing, observe, watching
from tests.support.cpus import HOST, RUNNABLE, allocating_with_fences, compiling_for, fence, small

R = torch.randn
nhwc = lambda *sizes: R(sizes).to(memory_format=torch.channels_last)
# The schedule that must turn up, a function, and its arguments.
CASES = {
    "flat": ("rows", lambda x: x * 2 + 1, lambda: [R(4099 + 70)]),
    "thinned": ("rows", lambda x: x[:, ::2] * x[:, 1::2].flip(1) + x[:, :100:3][:, :1], lambda: [R(5, 134)]),
    "padded": ("rows", lambda x: F.pad(x, (3, 2, 1, 0)) * 2, lambda: [R(7, 75)]),
    "gathered": (
        "rows",
        lambda x, at: x[at] + x[:, at][:1, :1],
        lambda: [R(9, 37), torch.randint(-9, 9, (41,))],
    ),
    "pooled": ("rows", lambda x: F.max_pool2d(x, 3, 2, 1), lambda: [R(2, 3, 9, 71).requires_grad_()]),
    "stretched": (
        "rows",
        lambda x: (F.interpolate(x, scale_factor=(1, 2)) + 1, x.repeat_interleave(4, -1)[..., 3:] * 2),
        lambda: [R(2, 3, 3, 37)],
    ),
    "softmax": ("rows", lambda x: x.softmax(-1), lambda: [R(9, 203).requires_grad_()]),
    "long rows": ("rows", lambda x: (x.logsumexp(1), *torch.var_mean(x, 1)), lambda: [R(2, 2051)]),
    "shared columns": ("columns", lambda x, w: x * w.exp(), lambda: [R(70, 37), R(37)]),
    "column totals": ("columns", lambda x: (x.softmax(0), x.argmax(0)), lambda: [R(131, 37)]),
    "scan beside a total": ("columns", lambda x: x.cumsum(0) - x.sum(0), lambda: [R(40, 37)]),
    "rows and columns": (
        "columns",
        lambda x, w, b: F.layer_norm(x, w.shape, w, b),
        lambda: [each.requires_grad_() for each in (R(133, 19), R(19), R(19))],
    ),
    "groups": (
        "columns",
        lambda x, w: F.group_norm(x, 6, w).relu(),
        lambda: [nhwc(5, 18, 9, 7).requires_grad_(), R(18).requires_grad_()],
    ),
    "transposed": (
        "transposed",
        lambda x, y: (x + y.t(), (y.t() * 2).t().contiguous()),
        lambda: [R(70, 83), R(83, 70)],
    ),
}


def run(name, cpu, dtype=torch.float32, dynamic=False):
    schedule, fn, make = CASES[name]
    args = [
        x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in make()
    ]
    want = observe(fn, copy.deepcopy(args))
    with watching() as built, compiling_for(cpu):
        compiled = torch.compile(fn, backend="fxfuse", options=STRICT, dynamic=dynamic)
        for at_end in (True, False):
            with allocating_with_fences(at_end):
                got = observe(compiled, fence(copy.deepcopy(args), at_end))
            assert_same(got, want, scaled=1e-5 if dtype == torch.float32 else 2e-2)
    assert not built.eager_calls and (dynamic or schedule in {tile.schedule for tile in built.tiles})
    return built


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("instructions", RUNNABLE, ids=lambda each: each.name)
def test_a_schedule_agrees_with_eager(name, instructions):
    run(name, small(replace(HOST, instructions=instructions)))


@pytest.mark.parametrize("name", CASES)
def test_a_schedule_agrees_in_16_bits_with_dynamic_sizes(name):
    """On AVX2, which has no masks for them."""
    run(name, replace(HOST, instructions=RUNNABLE[min(1, len(RUNNABLE) - 1)]), torch.bfloat16, dynamic=True)


@pytest.mark.parametrize("name", ["padded", "softmax", "gathered", "transposed"])
@pytest.mark.parametrize(
    ("instructions", "register"), [(AVX512, "zmm"), (NEON, ".4s")], ids=["AVX-512", "AArch64"]
)
def test_kernels_build_for_other_cpus(name, instructions, register, monkeypatch):
    monkeypatch.setattr(jit, "load", lambda module, _: lambda arguments: 0)
    _, fn, make = CASES[name]
    with watching() as built, compiling_for(replace(HOST, instructions=instructions)), torch.no_grad():
        torch.compile(fn, backend="fxfuse", options=STRICT)(*make())
    assert register in "".join(jit.assembly(kernel.module, instructions) for kernel in built.kernels)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("instructions", RUNNABLE, ids=lambda each: each.name)
def test_a_large_tensor_is_transposed_in_long_blocks(instructions, dtype):
    fn = lambda x, y: x + y.t()
    args = [torch.randint(-60, 60, sizes, dtype=dtype) for sizes in [(2099, 2111), (2111, 2099)]]
    cpu = replace(HOST, instructions=instructions)
    with watching() as built, compiling_for(cpu), allocating_with_fences(at_end=True):
        got = torch.compile(fn, backend="fxfuse", options=STRICT)(*fence(args, at_end=True))
    assert torch.equal(got, fn(*args))
    (tile,), (kernel,) = built.tiles, built.kernels
    assert kernel.tile.startswith("transposed") and tile.dims[-1].block > TURNED_COLUMNS


def reuses_a_product(x, y):
    return (x @ torch.eye(x.shape[1], dtype=x.dtype)).add_(y.t()) * 2


TRANSPOSES = {
    "load": lambda x, y: x + y.t(),
    "store": lambda x, y: (x * x[:1] + x.flip(0)).t().contiguous(),
    "either": lambda x, y: (x * x[:, :1]).t().contiguous(),
    "two results": lambda x, y: (x * y.t(), x > y.t()),
    "in place": lambda x, y: x.add_(y.t() * 2),
    "overwriting": reuses_a_product,
}


@pytest.mark.parametrize("name", TRANSPOSES)
@pytest.mark.parametrize(
    ("dtype", "rows", "columns"),
    [(torch.float32, 16, 48), (torch.float32, 37, 21), (torch.float64, 8, 83)],
    ids=str,
)
def test_squares_overlap_unless_the_kernel_is_in_place(name, dtype, rows, columns):
    """Any CPU can run code that is planned for registers of 64 bytes."""
    cpu = replace(HOST, instructions=replace(HOST.instructions, lanes=AVX512.lanes))
    args = [R(rows, columns, dtype=dtype), R(columns, rows, dtype=dtype)]
    want = observe(TRANSPOSES[name], copy.deepcopy(args))
    with watching() as built, compiling_for(cpu):
        compiled = torch.compile(TRANSPOSES[name], backend="fxfuse", options=STRICT)
        for at_end in (True, False):
            with allocating_with_fences(at_end):
                assert_same(observe(compiled, fence(copy.deepcopy(args), at_end)), want, exact=True)
    would_repeat = name in ("in place", "overwriting") and columns % 16 != 0
    assert built.kernels[-1].tile.startswith("transposed" if would_repeat else "squares")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_long_sum_is_as_accurate_as_eagers(dim, dtype):
    x = torch.full((100_003, 5), 0.1, dtype=dtype).movedim(0, dim).contiguous()
    exact = math.fsum([x[0, 0].item()] * 100_003)
    with fusing():
        found = torch.compile(lambda x: x.sum(dim), backend="fxfuse")(x)
    error = lambda totals: (totals.double() - exact).abs().max()
    assert error(found) <= max(error(x.sum(dim)), exact * torch.finfo(dtype).eps)


def test_the_last_of_repeated_indices_wins():
    x, at, values = torch.zeros(3, 7), torch.randint(7, (3, 50_000)), R(3, 50_000)
    fn = lambda x, at, values: x.scatter(1, at, values * 2)
    with fusing():
        assert torch.equal(torch.compile(fn, backend="fxfuse")(x, at, values), fn(x, at, values))


@pytest.mark.parametrize("places", [1, 7])
@pytest.mark.parametrize("total", [torch.sum, torch.numel])
def test_the_last_of_repeated_computed_indices_wins(places, total):
    def fn(out, x):
        at = torch.arange(len(x)) % places if places > 1 else torch.zeros(len(x), dtype=torch.int64)
        return out.scatter_(0, at[:, None].expand_as(x), x * 2), total(x)

    x = R(400_003, 3)
    with fusing():
        compiled = torch.compile(fn, backend="fxfuse")
        for _ in range(20):
            assert torch.equal(compiled(torch.zeros(7, 3), x)[0], fn(torch.zeros(7, 3), x)[0])


@pytest.mark.parametrize("places", [9001, 7])
def test_a_scatter_beside_a_split_sum_stores_each_row_in_order(places):
    args = R(places, 3, 3), torch.randperm(9001) % places, R(9001, 3, 6)[..., 1:-2]
    fn = lambda out, at, x: (out.index_copy_(0, at, x.clone()), x.sum((0, 1)))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # with more, eager's own order is open
    want = observe(fn, copy.deepcopy(args))
    torch.set_num_threads(threads)
    with fusing():
        assert_same(observe(torch.compile(fn, backend="fxfuse"), args), want, rtol=1e-4, atol=1e-3)


def test_probing_a_large_stack_frame_disturbs_no_value():
    """The backward keeps a channel's gradient on the stack. LLVM 22 probed it with a register in use."""
    fn = lambda x, w, b: F.max_pool2d(F.batch_norm(x * 2, None, None, w, b, True).relu(), 3, 2, 1)
    args = [each.requires_grad_() for each in (R(4, 64, 64, 64), R(64), R(64))]
    with fusing(), watching() as built:
        got = observe(torch.compile(fn, backend="fxfuse"), args)
    assert_same(got, observe(fn, args), scaled=1e-5)
    for kernel in built.kernels:
        before_any_branch = re.split(r"\tj\w+\t", jit.assembly(kernel.module, AVX512))[0]
        assert "(%rsp)" in before_any_branch or "(%rbp)" in before_any_branch


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_narrow_edges_are_padded_with_no_gather(mode):
    fn = lambda x: [F.pad(x.relu(), pad, mode) for pad in [(1, 1, 1, 1), (1, 0, 0, 2), (0, 1, 3, 0)]]
    calls = [(torch.randn(3, 5, width),) for width in (37, 5, 150)]
    built = assert_agrees(fn, calls, exact=True, options={"interpret": False})
    assert not any("gather" in kernel.module for kernel in built.kernels)


@pytest.mark.parametrize("pad", [(3, 0, 0, 2), (2, 4, 0, 0)], ids=str)
def test_a_wide_reflection_gathers_at_most_its_edges(pad):
    calls = [(torch.randn(3, 5, width),) for width in (37, 5, 150)]
    fn = lambda x: F.pad(x.relu(), pad, "reflect")
    built = assert_agrees(fn, calls, exact=True, options={"interpret": False})
    edges = 3 * 7 * max(pad)
    gathering = [tile for tile, kernel in zip(built.tiles, built.kernels) if "gather" in kernel.module]
    assert all(volume(tile.kernel.axes) <= edges for tile in gathering)
