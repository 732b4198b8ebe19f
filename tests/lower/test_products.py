"""Products with few rows: their weights are converted or unpacked in the kernel that sums them."""

import pytest
import torch
import torch.nn.functional as F

from fxfuse.ir.expr import walk
from fxfuse.lower.products import MOST_ROWS
from tests.support.agree import STRICT, assert_agrees, fusing
from tests.support.gpus import SMALL, planning_for

OUTPUTS, INPUTS, GROUP = 40, 192, 32


def whole(*shape, device, dtype=torch.bfloat16):
    """Small whole numbers, whose sums are the same in any order."""
    return torch.randint(-3, 4, shape, device=device).to(dtype)


def bits(*shape, device, dtype):
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, device=device, dtype=dtype)


def largest_written(built):
    steps = [step for plan in built.plans for step in plan.program.commands]
    return max(buffer.view().numel for step in steps for buffer in step.writes)


PRODUCTS = {
    "scaled after": lambda x, w, s: F.linear(x, w.to(x.dtype)) * s,
    "scaled before": lambda x, w, s: F.linear(x[None], w.to(x.dtype) * s[:, None], s),
    "by columns": lambda x, w, s: x[:, :OUTPUTS] @ w.to(x.dtype),
    "on the left": lambda x, w, s: torch.addmm(s[:, None], w.to(x.dtype), x.t()),
    "vector": lambda x, w, s: (w.to(x.dtype) @ x[0], torch.addmv(s, w.to(x.dtype), x[0] * 2)),
    "batched": lambda x, w, s: x.view(-1, 2, 96).transpose(0, 1) @ w.to(x.dtype).view(2, 96, -1),
}


@pytest.mark.parametrize(
    ("name", "rows", "stored", "dtype"),
    [
        ("scaled after", 1, torch.int8, torch.bfloat16),
        ("scaled after", MOST_ROWS, torch.float8_e4m3fn, torch.float16),
        ("scaled before", 3, torch.int8, torch.bfloat16),
        ("by columns", 2, torch.float8_e5m2, torch.float32),
        ("on the left", 2, torch.int8, torch.float64),
        ("vector", 1, torch.int8, torch.float32),
        ("batched", 2, torch.int8, torch.bfloat16),
    ],
    ids=str,
)
def test_converted_weights_are_never_stored(name, rows, stored, dtype, device):
    x, scale = whole(rows, INPUTS, device=device, dtype=dtype), whole(OUTPUTS, device=device, dtype=dtype)
    weights = whole(OUTPUTS, INPUTS, device=device, dtype=stored)
    built = assert_agrees(PRODUCTS[name], (x, weights, scale), exact=True)
    assert largest_written(built) <= x.numel()


def halves(words):
    return [words & 15, words >> 4]


def fields(words, dim):
    shifts = torch.arange(0, 32, 4, dtype=words.dtype, device=words.device)
    return words.unsqueeze(dim) >> (shifts if dim == -1 else shifts[:, None]) & 15


UNPACKED = {
    "interleaved": (torch.uint8, lambda words: torch.stack(halves(words), -1)),
    "end to end": (torch.uint8, lambda words: torch.cat(halves(words), -1)),
    "by group": (torch.uint8, lambda words: torch.cat(halves(words.view(OUTPUTS, -1, GROUP // 2)), -1)),
    "shifted": (torch.int32, lambda words: fields(words, -1)),
    "by columns": (torch.int32, lambda words: fields(words.view(-1, OUTPUTS), 1).flatten(0, 1).t()),
    "looked up": (
        torch.uint8,
        lambda words: (torch.arange(16, device=words.device) % 7)[torch.stack(halves(words), -1).long()],
    ),
}


@pytest.mark.parametrize(("name", "rows"), [*((name, 1) for name in UNPACKED), ("interleaved", 2)])
def test_each_packed_word_is_loaded_once(name, rows, device):
    dtype, unpack = UNPACKED[name]

    def fn(x, words, scales):
        groups = unpack(words).reshape(OUTPUTS, -1, GROUP).to(x.dtype)
        return F.linear(x.relu(), ((groups - 8) * scales[..., None]).flatten(1))

    words = bits(OUTPUTS, INPUTS // 2 // dtype.itemsize, device=device, dtype=dtype)
    x, scales = whole(rows, INPUTS, device=device), whole(OUTPUTS, INPUTS // GROUP, device=device)
    built = assert_agrees(fn, (x, words, scales), exact=True)
    assert largest_written(built) <= x.numel()
    (product,) = [tile.kernel for tile in built.tiles if tile.kernel.reductions]
    (load,) = [load for load in product.loads if load.dtype == dtype]
    assert load.axes == product.axes
    assert not any(x.op == "inside" and x.args[0].op == "affine" for x in walk(product.roots))


def test_a_long_packed_sum_is_split(device):
    fn = lambda x, words: x @ torch.stack(halves(words), 1).flatten(0, 1).float()
    args = whole(1, 2002, device=device, dtype=torch.float32), bits(1001, 3, device=device, dtype=torch.uint8)
    with planning_for(SMALL):
        built = assert_agrees(fn, args, exact=True)
    assert any(tile.kernel.partial for tile in built.tiles)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_product_has_at_most_twice_eagers_error(dtype, device):
    fn = lambda x, w, s: F.linear(x, w.to(x.dtype) * s[:, None], s)
    x, scale = torch.randn(1, 3000, device=device).to(dtype), torch.rand(64, device=device).to(dtype)
    weights = bits(64, 3000, device=device, dtype=torch.int8)
    exact = F.linear(x.double(), (weights.to(dtype) * scale[:, None]).double(), scale.double())
    with fusing():
        got = torch.compile(fn, backend="fxfuse", options=STRICT)(x, weights, scale)
    assert (got - exact).norm() <= 2 * (fn(x, weights, scale) - exact).norm()


def test_the_matrix_may_be_dynamic_and_the_rows_have_gradients(device):
    def args(outputs, inputs):
        x, scale = (whole(*shape, device=device, dtype=torch.float32) for shape in [(1, inputs), (outputs,)])
        return x.requires_grad_(), whole(outputs, inputs, device=device, dtype=torch.int8), scale

    assert_agrees(PRODUCTS["scaled after"], [args(40, 64), args(7, 5), args(33, 301)], dynamic=True)


LEFT_TO_THE_LIBRARY = {
    "many rows": lambda x, w: F.linear(x, w.float()),
    "stored anyway": lambda x, w: (F.linear(x[:1], matrix := w.float()), matrix),
    "not converted": lambda x, w: F.linear(x[:1].relu(), x),
    "scaled bias": lambda x, w: torch.addmm(x[0, :OUTPUTS], x[:1], w.float().t(), beta=0),
}


@pytest.mark.parametrize("name", LEFT_TO_THE_LIBRARY)
def test_what_the_library_does_as_well_is_left_to_it(name, device):
    x, weights = (
        whole(MOST_ROWS + 1, INPUTS, device=device).float(),
        bits(OUTPUTS, INPUTS, device=device, dtype=torch.int8),
    )
    built = assert_agrees(LEFT_TO_THE_LIBRARY[name], (x, weights), exact=True, eager={"mm", "addmm"})
    assert built.eager_calls
