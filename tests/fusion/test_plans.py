"""Common programs whose plan could be far worse than it need be: in memory, passes or compile time."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fxfuse
from tests.support.agree import assert_agrees
from tests.support.gpus import SMALL, planning_for


def meta(*size, dtype=torch.bfloat16, grad=False):
    return torch.empty(size, dtype=dtype, device="meta", requires_grad=grad)


def chunked_loss(x, w, targets):
    loss = lambda rows, wanted: F.cross_entropy(F.linear(rows, w).float(), wanted)
    chunks = zip(x.chunk(6), targets.chunk(6))
    return torch.stack([checkpoint(loss, *chunk, use_reentrant=False) for chunk in chunks]).mean()


def test_checkpointed_chunks_hold_one_chunk_and_two_gradients_of_their_weight():
    x, w = meta(6 * 1024, 1024, grad=True), meta(32768, 1024, grad=True)  # as large as a chunk's logits
    report = fxfuse.explain(chunked_loss, (x, w, meta(len(x), dtype=torch.int64)), backward=True)
    assert report.programs[0].peak_bytes < 1.1 * w.nbytes and report.peak_bytes < 3.3 * w.nbytes


def test_checkpointed_chunks_give_eagers_gradients(device):
    x, w = (torch.randn(n, 8, device=device, requires_grad=True) for n in (48, 8))
    assert_agrees(chunked_loss, (x, w, torch.randint(8, (48,), device=device)), eager={"mm"})


def kept(fn, *args):
    """What the forward leaves in memory, its result included, in tensors like the first argument."""
    return fxfuse.explain(fn, args, backward=True).programs[0].kept_bytes / args[0].nbytes


def test_an_activation_on_both_sides_of_a_call_is_not_saved():
    def excite(x, w):
        y = F.silu(x @ w)
        return y * (y.mean(0, keepdim=True) @ w).sigmoid()

    assert kept(excite, meta(4096, 512, grad=True), meta(512, 512, grad=True)) < 2.1


def test_a_relu_is_saved_as_its_mask_unless_a_product_needs_it():
    x, w = meta(4096, 512, dtype=torch.float32, grad=True), meta(512, 512, dtype=torch.float32, grad=True)
    assert kept(lambda x, w: (x @ w).relu() * 2, x, w) == 1.25
    assert kept(lambda x, w: (x @ w).relu() @ w, x, w) == 2


def softmax_with_statistics(x, y):
    top = x.amax(-1, keepdim=True)
    total = (x - top).exp().sum(-1, keepdim=True)
    return top, total, ((x - top).exp() / total * y).sum()


def divergence(x, y):
    return F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="batchmean")


def several_totals(x, y):
    z = F.layer_norm(x, x.shape[-1:]) * y
    return z, z.amax(), z.mean()


def total_for_each_batch(x, y):
    return (x.softmax(-1) * y).unflatten(0, (2, -1)).sum((1, 2))


@pytest.mark.parametrize("fn", [softmax_with_statistics, divergence, several_totals, total_for_each_batch])
def test_a_total_of_reduced_rows_starts_in_their_kernel(fn, device):
    x, y = torch.randn(2, 16, 100, dtype=torch.float64, device=device)
    with planning_for(SMALL):
        built = assert_agrees(fn, (x, y), launches=2)
    assert built.kernels[1].bytes_moved < x.nbytes / 10


LONE_OPS = {
    "select_scatter": lambda y, row, index: y.select_scatter(row, 0, 3),
    "index_copy": lambda y, row, index: y.index_copy(0, index, row[None]),
    "index_put": lambda y, row, index: y.index_put((index,), row),
}


@pytest.mark.parametrize("name", LONE_OPS)
def test_a_lone_write_to_a_products_result_copies_nothing(name, device):
    x, row, index = (
        torch.randn(32, 32, device=device),
        torch.randn(32, device=device),
        torch.tensor([3], device=device),
    )
    fn = lambda x, row, index: LONE_OPS[name](x @ x, row, index)
    built = assert_agrees(fn, (x, row, index), options={"fusion_threshold": 2}, eager={"mm"}, launches=1)
    assert built.kernels[0].bytes_moved < x.nbytes / 4


def test_a_lone_op_of_two_passes_gets_a_kernel():
    x, mask = meta(64, 64), meta(64, 64, dtype=torch.bool)
    assert not fxfuse.explain(
        lambda x, y, mask: (F.pad(x, (1, 1)), y.masked_fill(mask, 0)), (x, x + 1, mask)
    ).eager_calls


def test_repeated_shuffles_compile_in_polynomial_time(device):
    def shuffled(x):
        for _ in range(32):  # each index is used twice by the next, so a walk of the tree would never end
            x = x.view(8, 6, 10).transpose(1, 2).reshape(8, 60) + 1
        return x

    assert_agrees(shuffled, (torch.randn(8, 60, device=device),), exact=True, launches=1)


ODD_ROWS = {
    "softmax": lambda x, w: x.softmax(-1),
    "norm": lambda x, w: ((y := x + x * w), F.layer_norm(y, w.shape, w)),
    "places": lambda x, w: (x[1:, 3:].argmax(-1), x[1:, 3:].sum(-1)),
    "in place": lambda x, w: x.sub_(x.amax(-1, keepdim=True)),
}


@pytest.mark.parametrize("name", ODD_ROWS)
def test_long_rows_that_are_out_of_line_are_peeled(name, device):
    x, w = torch.randn(17, 303, device=device), torch.randn(303, device=device)
    with planning_for(SMALL):
        assert all(tile.is_peeled for tile in assert_agrees(ODD_ROWS[name], (x, w)).tiles)


def test_peeled_rows_may_be_shorter_than_their_ends(device):
    calls = [(torch.randn(17, length, device=device).bfloat16(),) for length in (301, 3, 9, 15)]
    with planning_for(SMALL):
        assert assert_agrees(lambda x: x.argmin(-1), calls, dynamic=True).tiles[0].is_peeled


def test_an_elementwise_kernel_peels_rows_that_have_values_of_their_own(device):
    x, scales = torch.randn(17, 4099, device=device), torch.randn(17, 1, device=device)
    with planning_for(replace(SMALL, processors=1)):
        (tile,) = assert_agrees(lambda x, scales: x.mul_(scales).add_(1), (x, scales), exact=True).tiles
    assert tile.is_peeled


def scaled_by_its_largest(x, w):
    y = F.rms_norm(x, w.shape, w)
    return y / y.abs().amax()


def test_a_total_of_reduced_rows_starts_in_their_kernel_before_a_second_pass(device):
    x, w = torch.randn(16, 100, device=device), torch.randn(100, device=device)
    with planning_for(SMALL):
        assert_agrees(scaled_by_its_largest, (x, w), launches=3)
    x = meta(16384, 4096)
    assert fxfuse.explain(scaled_by_its_largest, (x, meta(4096))).bytes_moved < 3.1 * x.nbytes


def test_a_sum_of_arguments_is_saved_in_place_of_a_copy_of_each():
    x, y = meta(4096, 512, grad=True), meta(4096, 512)
    assert kept(lambda x, y: (x + y).softmax(-1) * 2, x, y) < 2.1


def test_a_checkpoint_keeps_the_statistics_of_long_rows(device):
    fn = lambda x: checkpoint(lambda x: x.sin().logsumexp(-1), x, use_reentrant=False)
    backward = lambda x: fxfuse.explain(fn, (x,), backward=True).kernels[-1].bytes_moved / x.nbytes
    assert backward(meta(1024, 1 << 17, grad=True)) < 2.1
    assert kept(fn, meta(1024, 1024, grad=True)) == 1 / 1024
    assert_agrees(fn, (torch.randn(2, 1 << 15, device=device, requires_grad=True),))


def pooled_norm(x, w):
    return F.avg_pool2d(F.group_norm(x, 1, w), 3, 1, 1)


def test_a_value_that_is_too_costly_to_recompute_is_stored_at_its_narrowest():
    x = meta(128, 56, 56, 64).permute(0, 3, 1, 2).requires_grad_()
    _, backward = fxfuse.explain(pooled_norm, (x, meta(64, grad=True)), backward=True).programs
    assert max(each.nbytes for each in backward.allocations) == x.nbytes


def test_a_weights_gradient_goes_first_where_that_frees_its_input():
    x, w, bias = meta(4096, 1024, grad=True), meta(8192, 1024, grad=True), meta(8192, grad=True)
    report = fxfuse.explain(lambda x, w, bias: F.linear(x.sin(), w, bias), (x, w, bias), backward=True)
    assert report.programs[1].peak_bytes < 1.1 * (w.nbytes + x.nbytes)


def test_a_large_weights_gradient_waits_until_other_layers_have_freed_memory():
    def network(x, head, *weights):
        for weight in weights:
            x = F.linear(x, weight).sin()
        return F.linear(x, head).sin().sum()

    x, head = meta(4096, 1024), meta(16384, 1024, grad=True)
    args = x, head, *(meta(1024, 1024, grad=True) for _ in range(4))
    assert fxfuse.explain(network, args, backward=True).programs[1].peak_bytes < head.nbytes * 0.6
