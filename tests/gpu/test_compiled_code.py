"""Programs whose source is right in the interpreter, and which Triton's compiler can still get wrong."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.agree import assert_agrees

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def arange(*bounds, dtype=torch.int64):
    return torch.arange(*bounds, dtype=dtype, device="cuda")


def whole(*size, dtype=torch.float32):
    return torch.randint(-4, 5, size, device="cuda").to(dtype)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8], ids=str)
def test_a_range_that_goes_negative_is_divided(dtype):
    def fn(x, start):
        ranges = (arange(4096) - 2048).to(dtype), arange(4096).to(dtype) + start * 16
        divisions = (
            lambda r, n: r % n,
            lambda r, n: r.fmod(n),
            lambda r, n: r // n,
            lambda r, n: r.div(n, rounding_mode="trunc"),
        )
        return [x + divide(r, n) for r in ranges for divide in divisions for n in (12, -8)]

    assert_agrees(fn, (whole(4096), torch.tensor(-5, dtype=dtype, device="cuda")), exact=True)


def test_such_a_remainder_is_an_index():
    fn = lambda x, table: x + F.embedding((arange(4096) - 2048) % 12, table)[:, 0]
    assert_agrees(fn, (whole(4096), whole(12, 2)), exact=True)


def test_arithmetic_on_ranges_claims_no_alignment():
    def fn(table):
        rows, columns = arange(512), arange(64)
        picks = rows + rows, rows % 64 % 12, torch.maximum(rows, 511 - rows)
        masks = [torch.where(each[:, None] + columns < 32, 1.0, 0.0) for each in picks]
        return masks, [table[:, :64][each] * 2 for each in picks]

    assert_agrees(fn, (whole(1024, 65),), exact=True)


MOVES = {
    "roll back": lambda x: x.roll((-4, -8), (-2, -1)),
    "roll twice": lambda x: x[..., :16].roll(4, 0).roll(8, 0).flatten(0, 2).roll(4, 0).roll(8, 0) * 2,
    "pad a roll": lambda x: F.pad(x.roll(4, -1), (16, 15, 8, 0)),
    "pad a reshape": lambda x: F.pad(x.transpose(1, 2).flatten(), (64, 64)) * 2,
    "a strided write": lambda x: torch.slice_scatter(x, x[..., 1:5] * 2, -1, 16, 32, 4),
    "reflect": lambda x: F.pad(x.detach()[..., :32], (16, 16, 4, 4), mode="reflect"),
    "pool": lambda x: (
        F.max_pool2d(F.pad(x, (8, 7)), 3, 2, 1) + F.avg_pool2d(F.pad(x, (7, 8)), 4, 2, 1)[..., :1]
    ),
}


@pytest.mark.parametrize("name", MOVES)
def test_indices_that_go_negative_or_wrap_around(name):
    assert_agrees(MOVES[name], (whole(12, 4, 24, 33).requires_grad_(),))


def test_remainders_of_remainders_claim_no_alignment():
    fn = lambda x: x[:, :16].roll(4, 0).roll(8, 0) * 2
    assert_agrees(fn, (whole(1200, 17),), exact=True)


@pytest.mark.parametrize(
    "unrelated",
    [lambda y, t: t, lambda y, t: torch.where(t.long() == t.long(), t, y), lambda y, t: t + y.int() * 0],
    ids=["apart", "never chosen", "times zero"],
)
def test_a_result_takes_memory_that_other_warps_still_read(unrelated):
    def fn(a, w):
        y, t = a @ w, arange(4096) * 0.5
        return (y * t).bfloat16(), unrelated(y, t)

    built = assert_agrees(fn, (whole(4096, 8), whole(8)), exact=True, eager={"mv"}, launches=1)
    assert any(home.reuses for home in built.plans[0].program.storages.values())


def test_an_argument_is_overwritten_beside_a_narrower_result():
    def fn(x):
        old = (x * (t := arange(4096) * 0.5)).bfloat16()
        x.copy_(t)
        return old

    assert_agrees(fn, (whole(4096),), exact=True)


def test_a_small_update_shares_a_launch_with_more_warps():
    fn = lambda x, y: (x.mul_(2), y.softmax(-1))
    built = assert_agrees(fn, (whole(16, 32), whole(2, 16384)), launches=1)
    assert built.kernels[0].source.warps > 4


@pytest.mark.parametrize("size", [(64,), (3, 64)], ids=str)
def test_threads_agree_on_a_sum_of_products_under_fast_numerics(size):
    fn = lambda x, y: ((x * y).sum(0), (x * y).sum(-1), (x * x).sum())
    assert_agrees(fn, tuple(torch.randn(2, *size, device="cuda")), options={"numerics": "fast"})


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8], ids=str)
def test_a_shift_counts_with_all_its_bits(dtype):
    counts = [0, 1, 7, 8, 15, 16, 31, 32, 63, 64, 65, 257, 2**16 + 1, 2**32, 2**32 + 1, -1, -(2**63) + 1]
    n = torch.tensor(counts * 64, device="cuda").to(dtype)
    x = torch.randint(-100, 100, n.shape, device="cuda").to(dtype)
    assert_agrees(lambda x, n: (x << n, x >> n, 2**n, 3 << n, x.abs() >> n), (x, n), exact=True)
