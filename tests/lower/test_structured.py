"""Reductions, pieces, gathers and windows, each against eager on a full-sized GPU and on a small one."""

import math

import pytest
import torch
import torch.nn.functional as F

from fxfuse.backends.triton.gpu import INTERPRETER
from tests.support.agree import STRICT, assert_agrees, fusing
from tests.support.gpus import SMALL, planning_for


@pytest.fixture(params=[INTERPRETER, SMALL], ids=["large_gpu", "small_gpu"])
def gpu(request):
    with planning_for(request.param):
        yield


def whole(*size, device, dtype=torch.float32):
    """Small whole numbers add exactly in any order."""
    return torch.randint(-3, 4, size, device=device).to(dtype)


@pytest.mark.parametrize("dim", [0, 2, (0, 2), (0, 1, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_exact_reductions(dim, dtype, device, gpu):
    def fn(x):
        return (
            x.sum(dim),
            x.amax(dim),
            x.amin(dim, keepdim=True),
            x.any(dim),
            x.all(dim),
            x.count_nonzero(dim),
        )

    assert_agrees(fn, (whole(37, 3, 300, device=device, dtype=dtype),), exact=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64, torch.uint8])
def test_extremes_and_their_places(dtype, device, gpu):
    x = whole(5, 700, device=device).abs().to(dtype)
    if dtype.is_floating_point:
        x[1, 400], x[1, 600], x[2], x[3, 9] = math.nan, math.nan, -math.inf, -0.0
    fn = lambda x: (*x.max(1), *x.min(0), x.argmax(), x.argmin(1), x.max(), *x.aminmax(dim=1))
    assert_agrees(fn, (x,), rtol=0, atol=0)


@pytest.mark.parametrize("dim", [0, 1, None])
def test_statistics_and_their_gradients(dim, device, gpu):
    def fn(x):
        norms = [torch.linalg.vector_norm(x, order, dim) for order in (2, 1, 3, math.inf)]
        return x.mean(dim), x.var(dim), *torch.std_mean(x, dim, correction=0), x.nansum(dim), *norms

    assert_agrees(fn, (torch.randn(45, 301, device=device, dtype=torch.float64, requires_grad=True),))


def test_products(device, gpu):
    x = torch.randint(0, 2, (3, 400), device=device) * 2.0 - 1
    assert_agrees(lambda x: (x.prod(1), x.prod(), (x * 2).int().prod(0)), (x,), exact=True)


@pytest.mark.parametrize("size", [(4, 5000), (5000, 4), (20000,)])
def test_variance_stays_accurate_far_from_zero(size, device, gpu):
    x = torch.randn(size, device=device) + 1000
    dim = size.index(max(size))
    with fusing():
        got = torch.compile(lambda x: x.var(dim), backend="fxfuse", options=STRICT)(x)
    torch.testing.assert_close(got.double(), x.double().var(dim), rtol=1e-5, atol=0)


def test_half_precision_accumulates_in_float32(device, gpu):
    x = torch.full((3, 4096), 1.0, dtype=torch.bfloat16, device=device)
    assert_agrees(lambda x: (x.sum(1), x.mean(), x.half().sum(dtype=torch.float32)), (x,), exact=True)


PIECES = {
    "cat": lambda x, y: torch.cat([x * 2, y + 1, x], 1) * 3,
    "many": lambda x, y: torch.cat([x[:, n : 2 * n + 9] + n for n in range(7)], 1).relu(),
    "stack": lambda x, y: torch.stack([x + 1, y * 2], 1) - 1,
    "interleave": lambda x, y: torch.stack([x[:, ::2] * y[:, ::2], -x[:, 1::2]], -1).flatten(-2),
    "pad": lambda x, y: F.pad(x * y, (3, -2, 1, 2), value=2) + 1,
    "roll": lambda x, y: (x + 1).roll((3, -5), (0, 1)) * y,
    "slice_write": lambda x, y: torch.slice_scatter(x * 2, y[:, 3:20], 1, 5, 22) + 1,
    "stepped_write": lambda x, y: torch.slice_scatter(x, y[:, :11] * 2, 1, 1, 33, 3),
    "select_write": lambda x, y: torch.select_scatter(x + 1, y[0], 0, -2),
    "chunks": lambda x, y: math.prod((x + y).chunk(3, 1)) + x[2, :16],
    "reduced": lambda x, y: torch.cat([x, y * 2], 1).sum(1) + torch.cat([x, y], 0).sum(1)[:12],
    "diagonals": lambda x, y: (x * y).diagonal(3).sum() + x.view(4, 3, 48).diagonal(-1, 2, 0),
    "tiles": lambda x, y: (x.tril(2) + y.triu(-1)).repeat(2, 1, 3).flip(0, 2),
}


@pytest.mark.parametrize("name", PIECES)
def test_pieces_and_their_gradients(name, device, gpu):
    x, y = (whole(12, 48, device=device, dtype=torch.float64).requires_grad_() for _ in range(2))
    assert_agrees(PIECES[name], (x, y))


@pytest.mark.parametrize("name", ["cat", "pad", "roll", "interleave", "reduced"])
def test_pieces_of_dynamic_size(name, device):
    calls = [(whole(12, n, device=device), whole(12, n, device=device)) for n in (48, 20, 64)]
    assert_agrees(PIECES[name], calls, exact=True, dynamic=True)


def test_ranges(device):
    def fn(x):
        made = [torch.arange(3, 40, 4), torch.arange(9, -9, -2), torch.arange(0, 4.5, 0.5), torch.eye(9)[2]]
        return [x * each[:9].to(x.device) for each in made]

    with torch.device(device):
        assert_agrees(fn, (whole(9, device=device),), exact=True)


GATHERS = {
    "embedding": lambda x, i: F.embedding(i.abs(), x) * 2,
    "index": lambda x, i: (x + 1)[i],
    "two_indices": lambda x, i: x.view(7, 4, 5)[i, :, i[0] % 5] - 1,
    "index_select": lambda x, i: x.index_select(1, i[0].abs().int()).sum(1),
    "gather": lambda x, i: (x * 2).gather(0, i.abs()),
    "index_put": lambda x, i: (x * 2).index_put((i[0],), x[:4] + 1),
    "index_copy": lambda x, i: x.index_copy(0, i[0] % 7, x[3:] * 3),
    "scatter": lambda x, i: x.scatter(1, (i[:1] % 7).expand(7, -1), 5.0),
}
INDICES = [[-1, 0, 3, -5], [2, 2, 6, 1]]


@pytest.mark.parametrize("name", GATHERS)
def test_gathers(name, device):
    assert_agrees(
        GATHERS[name], (whole(7, 20, device=device), torch.tensor(INDICES, device=device)), exact=True
    )


@pytest.mark.parametrize("name", ["embedding", "index", "gather", "index_put"])
@pytest.mark.parametrize("stray", [7, -8, 2**32])
def test_an_index_out_of_range_is_an_error(name, stray, interpreter):
    """On CUDA it is a device-side assert, which ends the process's use of the GPU: see tests/gpu."""
    indices = torch.tensor(INDICES)
    indices[0, 1] = stray
    with fusing(), pytest.raises(IndexError, match="out of range"):
        torch.compile(GATHERS[name], backend="fxfuse", options=STRICT)(torch.randn(7, 20), indices)


def test_padding_around_a_gather_checks_only_real_indices(device):
    fn = lambda x, i: F.pad(x[i - 3] * 2, (0, 0, 2, 2)) + 1
    assert_agrees(
        fn, (whole(3, 20, device=device), torch.tensor([3, 5, 4], device=device)), exact=True, launches=1
    )


WINDOWS = {
    "max": lambda x: F.max_pool2d(x.relu(), 3, 2, 1),
    "max_indices": lambda x: F.max_pool2d(x, (2, 3), (1, 2), ceil_mode=True, return_indices=True),
    "average": lambda x: F.avg_pool2d(x * 2, 3, 2, 1),
    "average_edges": lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
    "nearest": lambda x: F.interpolate(x + 1, scale_factor=2),
    "nearest_uneven": lambda x: F.interpolate(x.detach(), size=(13, 7)) * 2,
    "edges": lambda x: F.pad(F.pad(x.detach() * 2, (2, 1, 0, 3), "reflect"), (1, 2, 2, 0), "replicate"),
    "shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2) + 1, 2),
}


@pytest.mark.parametrize("name", WINDOWS)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_windows_and_their_gradients(name, layout, device):
    x = whole(2, 8, 9, 10, device=device).contiguous(memory_format=layout).requires_grad_()
    assert_agrees(WINDOWS[name], (x,))


def test_a_cache_is_updated_in_place(device):
    def fn(keys, values, new, position):
        keys[:, position] = new * 2
        values[:1, 5:6] = new[:1] + 1
        return keys.cummax(1)[0], values.cummax(1)[0]

    cache = whole(2, 4000, 16, device=device)
    args = cache, cache.clone(), whole(2, 1, 16, device=device), torch.tensor([7], device=device)
    built = assert_agrees(fn, args, exact=True, eager={"cummax"}, launches=1)
    assert built.kernels[0].bytes_moved < cache.nbytes / 100
