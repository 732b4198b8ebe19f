"""Long runs of writes to slices give eager's bits, and move only what they write."""

import pytest
import torch

import fxfuse
from tests.support.agree import assert_agrees
from tests.support.cpus import allocating_with_fences
from tests.support.gpus import SMALL, planning_for

ROWS = 7


def fill_rows(x):
    out = torch.empty_like(x)
    for i in range(len(x)):
        out[i] = x[i] * i + 1
    return out


def fill_columns_in_part(x):
    out = x.t() * 2
    for i in range(1, len(x)):
        out[:, -i] = x[i] - 1
    return out


def add_to_rows(x):
    out = torch.ones_like(x)
    for i in range(len(x)):
        out[i] += x[i] * 3
    return out


def recurrence(x):
    out = torch.zeros_like(x)
    for i in range(2, len(x)):
        out[i] = out[i - 1].flip(0) - out[i - 2] + x[i]
    return out


def overlapping_windows(x):
    out = torch.zeros_like(x)
    for i in range(len(x) - 1):
        out[i : i + 2] += x[i : i + 2] * i
    return out


def fill_an_argument(x):
    doubled = x * 2
    for i in range(len(x)):
        x[i] = doubled[-1 - i] + 1
    return doubled


def update_an_argument(x):
    for i in range(1, len(x)):
        x[i] = x[i - 1] + x[i]


def keep_versions(x):
    kept, out = [], x + 1
    for i in range(len(x)):
        out = out.select_scatter(x[i] * 2, 0, i)
        kept += [out] * (i in (2, 5))
    return *kept, out * 2 + kept[0]


def multiply_the_last_row(x):
    out = torch.ones_like(x)
    for i in range(1, len(x)):
        out[i] = x[i] + out[i - 1] @ x[:3].t() @ x[:3]
    return out


FILLS = [fill_rows, fill_columns_in_part, add_to_rows, recurrence, overlapping_windows]


def whole_numbers(device, rows=ROWS):
    return torch.randint(-1, 2, (rows, 20), device=device).double()


@pytest.mark.parametrize(
    "fn", [*FILLS, fill_an_argument, update_an_argument, keep_versions, multiply_the_last_row]
)
def test_a_run_gives_eagers_bits(fn, device):
    assert_agrees(fn, (whole_numbers(device),), exact=True, eager={"mm"})


@pytest.mark.parametrize("fn", [fill_rows, recurrence, overlapping_windows])
def test_a_runs_gradient_gives_eagers_bits(fn, device):
    assert_agrees(fn, (whole_numbers(device).requires_grad_(),), exact=True)


@pytest.mark.parametrize("rows", [range(ROWS), [0] * ROWS, [0, 0, 1, 1, 0, 0]], ids=["each", "one", "two"])
def test_a_sum_of_slices_keeps_the_sign_of_zero(rows, device):
    fn = lambda x: [(x[i] * -0.0).square() for i in rows]
    assert_agrees(fn, (whole_numbers(device).requires_grad_(),), exact=True)


def test_rows_of_a_dynamic_length_are_filled_in_one_launch(device):
    def fn(x):
        out = x.new_empty(ROWS, len(x))
        for i in range(ROWS):
            out[i] = x * 2
        return out

    calls = [(torch.randn(size, device=device),) for size in (9, 30)]
    built = assert_agrees(fn, calls, exact=True, dynamic=True)
    assert all(len(plan.kernels) == 1 for plan in built.plans)


@pytest.mark.parametrize(("fn", "backward"), [(fill_rows, True), (overlapping_windows, False)])
def test_the_bytes_for_each_row_are_the_same_in_a_longer_run(fn, backward):
    def passes(rows):
        x = torch.empty(rows, 4096, device="meta", requires_grad=backward)
        return fxfuse.explain(fn, (x,), backward=backward).bytes_moved / x.nbytes

    assert passes(24) < 1.2 * passes(8)


def test_writes_that_change_nothing_keep_the_writes_before_them(device):
    """In the backward, each window's gradient is written back where it was read."""

    def fn(x):
        kept = x * (torch.rand(x.shape, device=x.device) < 0.5)
        y = kept - kept.sum(0, keepdim=True)
        for i in range(6):
            y.narrow(0, i, 3).add_(i)
        return y[0].fill_(4)

    x = torch.randn(300, dtype=torch.float64, device=device, requires_grad=True)
    with planning_for(SMALL), allocating_with_fences(False):  # fresh memory holds NaN
        assert_agrees(fn, (x,), eager={"rand"})
