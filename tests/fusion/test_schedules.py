"""Each schedule is reached, on a small GPU, and gives eager's values."""

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.backends.triton.gpu import INTERPRETER
from fxfuse.backends.triton.primitives import TRITON_PRIMITIVES
from fxfuse.errors import VerifyError
from tests.support.agree import STRICT, assert_agrees
from tests.support.gpus import SMALL, planning_for


@pytest.fixture(autouse=True)
def small_gpu():
    with planning_for(SMALL):
        yield


def randn(*size, device, grad=False):
    return torch.randn(size, device=device, dtype=torch.float64, requires_grad=grad)


def passes(built):
    return [kernel.source.text.count("for start in") for kernel in built.kernels]


def test_a_row_that_fits_is_loaded_once(device):
    x = randn(40, 100, device=device)
    built = assert_agrees(lambda x: F.layer_norm(x, [100]).softmax(-1), (x,), launches=1)
    assert passes(built) == [0] and built.kernels[0].bytes_moved == 2 * x.nbytes


@pytest.mark.parametrize(
    "fn", [lambda x: x.softmax(-1), lambda x: F.layer_norm(x, [700])], ids=["softmax", "variance"]
)
def test_a_long_row_takes_one_pass_for_its_statistics(fn, device):
    assert passes(assert_agrees(fn, (randn(16, 700, device=device),), launches=1)) == [2]


def test_a_second_pass_reads_back_a_stored_sum(device):
    x, y = randn(16, 700, device=device), randn(16, 700, device=device)
    fn = lambda x, y: ((h := x + y), h * h.square().mean(-1, keepdim=True))
    assert assert_agrees(fn, (x, y), launches=1).kernels[0].bytes_moved == 5 * x.nbytes


@pytest.mark.parametrize("size", [(1, 4096), (2, 3001), (3001, 5), (7, 3, 150)])
def test_few_long_rows_and_columns_are_split_and_repeatable(size, device):
    dims = (0, 2) if len(size) == 3 else (size.index(max(size)),)
    fn = lambda x: (
        (x - x.mean(dims, keepdim=True)) / x.std(dims, keepdim=True) + x.logsumexp(dims, keepdim=True)
    )
    built = assert_agrees(fn, (randn(*size, device=device),), launches=3)
    assert [tiled.kernel.partial for tiled in built.tiles] == [True, False, False]
    assert "atomic" not in "".join(kernel.source.text for kernel in built.kernels)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scatter_beside_a_ragged_split_stores_nothing_past_the_end(dynamic, device):
    """With `%`, whatever a masked load gives is a valid index."""
    fn = lambda out, at, x: (out.index_copy_(0, at % 3001, x * 2), x.sum((0, 1)))
    args = (
        randn(3001, 3, 3, device=device),
        torch.randperm(3001, device=device),
        randn(3001, 3, 3, device=device),
    )
    built = assert_agrees(fn, args, dynamic=dynamic, launches=2)
    assert any(tiled.kernel.partial for tiled in built.tiles)


def test_a_dynamic_column_is_split_at_every_length(device):
    calls = [(randn(rows, 8, device=device),) for rows in (900, 2, 37, 2001)]
    built = assert_agrees(lambda x: (x.sum(0), x.var(0), x.logsumexp(0)), calls, dynamic=None)
    assert sum(tiled.kernel.partial for tiled in built.tiles) >= 2


@pytest.mark.parametrize("rows", [256, 301])
def test_a_norms_three_gradients_read_their_operands_once(rows, device):
    args = randn(rows, 16, device=device, grad=True), *(randn(16, device=device, grad=True) for _ in range(2))
    built = assert_agrees(lambda x, w, b: F.layer_norm(x, [16], w, b), args, launches=3)
    assert len(built.tiles[1].kernel.reduced) == 2 and built.kernels[1].bytes_moved < 3.4 * args[0].nbytes


def test_independent_kernels_share_a_launch(device):
    args = randn(50, device=device), randn(7, 9, device=device), randn(3, 30, device=device)
    built = assert_agrees(lambda x, y, z: (x.sin() + 1, y.t().contiguous(), z.sum(1)), args, launches=1)
    assert len(built.tiles) == 3


def test_many_tensors_share_a_launch_through_a_table(device):
    def fn(xs, ys):
        torch._foreach_add_(xs, ys, alpha=2)
        return torch._foreach_norm(xs)

    make = lambda: [randn(n, 3, device=device) for n in (1, 11, 12, 13, 14, 15, 16, 17, 20, 21, 40)]
    built = assert_agrees(fn, [(make(), make()) for _ in range(2)])
    assert len(built.kernels) <= 2 and any(tiled.tabled for tiled in built.tiles)


def test_a_cheap_value_is_recomputed_and_a_costly_one_is_stored():
    x, angles, w = (torch.empty(size, device="meta") for size in [(4096, 4096), (4096,), (4096, 4096)])
    cheap = fxfuse.explain(lambda x, w: ((y := x * 2 + 1).sin() @ w) * y, (x, w))
    assert [kernel.bytes_moved // x.nbytes for kernel in cheap.kernels] == [2, 3]
    wavy = lambda a: sum((a * n).sin().tan() for n in range(1, 20))
    assert len(fxfuse.explain(lambda x, a: x * wavy(a), (x, angles)).kernels) == 2


def test_a_long_chain_needs_no_recursion(device):
    def chain(x):
        for step in range(700):
            x = x * 0.5 + step
        return x

    assert len(assert_agrees(chain, (randn(8, device=device),), exact=True).kernels) <= 8


def test_a_barrier_ends_a_kernel_and_copies_nothing(device):
    x = randn(8, 8, device=device, grad=True)
    fn = lambda x: fxfuse.barrier(fxfuse.barrier(x @ x).sin() * 2).cos()
    with torch.no_grad():
        built = assert_agrees(fn, (x,), eager={"mm"}, launches=2)
    assert [kernel.bytes_moved for kernel in built.kernels] == [2 * x.nbytes] * 2
    assert_agrees(fn, (x,), eager={"mm"})


@pytest.mark.parametrize("rows", [4, 400])
def test_a_value_is_not_read_from_a_cat_that_is_finished_later(rows, device):
    """As in a DenseNet, where each layer joins all the features so far."""

    def fn(x, w):
        features = [x.tanh(), x.mean(0, keepdim=True).expand_as(x)]
        for _ in range(3):
            joined = F.batch_norm(torch.cat(features, 1), None, None, training=True).relu()
            features.append(joined @ w[: joined.size(1)])
        top = x.amax(0)
        return features[-1], torch.cat([top, ((x - top) @ w[:8]).sum(0)])

    args = randn(rows, 8, device=device, grad=True), randn(32, 8, device=device, grad=True)
    assert_agrees(fn, args, eager={"mm"}, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_odd_size_has_a_branch_for_its_last_program(dynamic, device):
    calls = [(randn(n, 71, device=device), randn(n, 71, device=device)) for n in (75, 77, 3)]
    fn = lambda x, b: x.mul_(b).add_(1).relu()
    built = assert_agrees(fn, calls if dynamic else calls[0], exact=True, dynamic=dynamic)
    assert "else:" in built.kernels[0].source.text


@pytest.mark.parametrize("width", [49, 768])
def test_many_rows_take_few_warps(width, device):
    with planning_for(INTERPRETER):
        x = torch.randn((1 << 21) // width + 3, width, device=device)
        assert assert_agrees(lambda x: x.softmax(-1), (x,)).kernels[0].source.warps == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_verify_lets_a_gradient_that_cancels_be_other_noise(dtype, device):
    x = torch.randn(48, 6, device=device, dtype=dtype).t().requires_grad_()
    assert_agrees(lambda x: x.softmax(1).mean(), (x,), options={"verify": True})


def test_verify_allows_for_statistics_from_an_earlier_kernel(device):
    x = randn(4, 48, device=device, grad=True)
    assert len(assert_agrees(lambda x: F.group_norm(x, 1), (x,), options={"verify": True}).kernels) > 1


def test_verify_passes_right_kernels_and_names_a_wrong_one(device, monkeypatch):
    def fn(x, w):
        return (F.layer_norm(x.mul_(2), [8]) @ w).sin() - 1

    args = torch.randn(5, 8, device=device), torch.randn(8, 8, device=device, requires_grad=True)
    assert_agrees(fn, [args, args], options={"verify": True}, eager={"mm"})
    monkeypatch.setitem(TRITON_PRIMITIVES, "sin", TRITON_PRIMITIVES["cos"])
    torch.compiler.reset()
    with pytest.raises(VerifyError, match="kernel sin_sub differs from eager"):
        torch.compile(fn, backend="fxfuse", options=STRICT | {"verify": True})(*args)
