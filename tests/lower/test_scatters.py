"""Accumulating scatters against eager. Values are small whole numbers, so every order gives the same bits."""

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from tests.support.agree import STRICT, assert_agrees, fusing
from tests.support.gpus import SMALL, planning_for

GROUPING = {"sort", "searchsorted"}
NODES, WIDTH = 11, 20


def agrees(fn, args, **keywords):
    with planning_for(SMALL):
        return assert_agrees(fn, args, eager=GROUPING, rtol=0, atol=0, **keywords)


@pytest.fixture
def whole(device):
    return lambda *sizes, dtype=torch.float32: torch.randint(-2, 3, sizes).to(device, dtype)


def destinations(count, device, nodes=NODES):
    """Half go to one hub, and none to the first or the last node."""
    index = torch.randint(1, nodes - 1, (count,))
    return torch.where(torch.rand(count) < 0.5, 3, index).to(device)


def stored_bytes(built):
    return max(buffer.nbytes for plan in built.plans for launch in plan.kernels for buffer in launch.writes)


def test_messages_are_never_stored(whole, device):
    def layer(x, source, target, weight):
        return torch.zeros_like(x).index_add(0, target, x[source] * weight[:, None]).relu()

    x, edges = whole(NODES, WIDTH).requires_grad_(), 700  # the hub spans several chunks
    source, target = destinations(edges, device), destinations(edges, device)
    assert stored_bytes(agrees(layer, (x, source, target, whole(edges)))) < edges * WIDTH


@pytest.mark.parametrize("spread", [lambda x: x.repeat(1, WIDTH), lambda x: x.expand(-1, WIDTH).contiguous()])
def test_an_index_that_is_copied_along_its_rows_sends_whole_rows(spread, whole, device):
    def layer(x, source, target):
        return torch.zeros_like(x).scatter_add(
            0, spread(target[:, None]), x.gather(0, spread(source[:, None]))
        )

    x, edges = whole(NODES, WIDTH).requires_grad_(), 100
    source, target = destinations(edges, device), destinations(edges, device)
    assert stored_bytes(agrees(layer, (x, source, target))) < edges * WIDTH


def test_segments_that_end_on_a_cut(whole, device):
    index = torch.arange(6).repeat_interleave(torch.tensor([128, 0, 256, 1, 127, 3])).to(device)
    agrees(lambda x, index, y: x.index_add(0, index, y, alpha=-1), (whole(7, 8), index, whole(515, 8)))


@pytest.mark.parametrize("include_self", [True, False])
def test_every_reduction_shares_one_sort(whole, device, include_self):
    def fn(x, index, y):
        index, kinds = index[:, None].expand_as(y), ("sum", "amax", "amin", "mean")
        results = [x.scatter_reduce(0, index, y, kind, include_self=include_self) for kind in kinds]
        return *results, x.scatter_reduce(0, index, y.sign() + (y == 0), "prod", include_self=include_self)

    x, y = whole(NODES, WIDTH), whole(200, WIDTH)
    x[0, 0], x[2, 1], y[0, 2], y[1, 3] = -0.0, torch.nan, torch.nan, torch.inf
    built = agrees(fn, (x, destinations(200, device), y))
    targets = [getattr(command, "target", None) for command in built.plans[0].program.commands]
    assert targets.count(torch.ops.aten.sort.stable) == bool(built.eager_calls)


@pytest.mark.parametrize("count", [6, 150])
def test_a_few_rows_are_updated_in_place(whole, device, count):
    def fn(table, rows, columns, y):
        table.index_put_((rows, columns), y * 2, accumulate=True)

    args = whole(40, 9, 8), destinations(count, device) - 5, destinations(count, device, 5), whole(count, 8)
    built = agrees(fn, args)
    assert built.plans[0].program.peak_bytes < args[0].nbytes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int8, torch.bool])
def test_batches_with_their_own_indices(whole, device, dtype):
    def fn(x, index, y):
        return x.scatter_add(1, index[..., None].expand_as(y), y)

    index = destinations(150, device).view(3, 50)
    agrees(fn, (whole(3, NODES, 32, dtype=dtype), index, whole(3, 50, 32, dtype=dtype)))


def test_an_embeddings_gradient_skips_the_padding(whole, device):
    def fn(tokens, table, single):
        return F.embedding(tokens, table, padding_idx=3) * 2 + F.embedding(tokens * 0, single, padding_idx=0)

    tokens = destinations(180, device).view(2, 3, 30).int()
    agrees(fn, (tokens, whole(NODES, WIDTH).requires_grad_(), whole(1, WIDTH).requires_grad_()))


def test_a_constant_message_to_a_constant_place_is_sent_each_time(whole, device):
    def fn(x):
        return x.index_add(0, torch.zeros(9, dtype=torch.int64, device=device), x.new_ones(9, WIDTH))

    agrees(fn, (whole(4, WIDTH),))


def test_messages_in_pieces_that_read_the_result(whole, device):
    def fn(x, index, y):
        return x.index_add_(0, index, torch.cat([x[index[:20]], y * 2])).sum(1)

    agrees(fn, (whole(NODES, WIDTH), destinations(50, device), whole(30, WIDTH)))


def test_a_total_can_be_checked_and_verified(whole, device):
    def fn(x, index, y):
        return 7 // (x.index_add(0, index, y).abs() + 1)  # which asserts that it doesn't divide by zero

    args = whole(NODES, 8, dtype=torch.int64), destinations(30, device), whole(30, 8, dtype=torch.int64)
    agrees(fn, args, options={"verify": True})


def test_dynamic_sizes(whole, device):
    def fn(x, index, y):
        return x.index_add(0, index, y.abs())

    sizes = (7, 30), (40, 600), (9, 2)
    agrees(fn, [(whole(n, 16), destinations(e, device, n), whole(e, 16)) for n, e in sizes], dynamic=True)


def test_an_expert_may_get_no_tokens(whole, device):
    def expert(out, x, chosen):
        (tokens,) = torch.where(chosen > 0)
        return out.index_add_(0, tokens // 2, x[tokens] * 2)

    calls = [(whole(9, 8), whole(9, 8), chosen) for chosen in (whole(9).abs() + 1, whole(9) * 0)]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), planning_for(SMALL):
        assert_agrees(expert, calls, eager={*GROUPING, "nonzero"}, rtol=0, atol=0)


def test_the_gradient_of_one_gathered_element_needs_no_sort(whole, device):
    labels = destinations(6, device)[:, None]
    built = agrees(lambda x, labels: x.gather(1, labels) * 2, (whole(6, NODES).requires_grad_(), labels))
    assert not built.eager_calls


@pytest.mark.parametrize("interpret", [True, False])
def test_an_index_out_of_range_raises(interpreter, interpret):
    options = STRICT | {"interpret": interpret}
    compiled = torch.compile(lambda x, index, y: x.index_add(0, index, y), backend="fxfuse", options=options)
    for wrong in -1, NODES, 2**32:
        with pytest.raises((RuntimeError, IndexError), match="index out of range"):
            compiled(torch.zeros(NODES, WIDTH), torch.tensor([0, wrong, 1] * 3), torch.ones(9, WIDTH))


def test_the_cpu_adds_in_eagers_order():
    def fn(x, index, y):
        scalars = x[:, 0].index_add(0, index, y[:, 0] * 3)
        counts = x.scatter_add(1, index[:NODES, None] * (y[:NODES] > 0), y[:NODES] * 3)
        return x.index_add(0, index, y * 3), scalars, counts

    args = torch.randn(NODES, WIDTH), destinations(300, "cpu"), torch.randn(300, WIDTH)
    assert_agrees(fn, args, options={"interpret": False}, exact=True)


def test_the_cpu_adds_half_precision_as_widely_as_eager():
    def fn(x, index, y):
        return x.scatter_add(0, index[:, None].expand_as(y), y)

    args = torch.zeros(2, WIDTH).bfloat16(), torch.ones(300).long(), torch.ones(300, WIDTH).bfloat16()
    compiled = torch.compile(fn, backend="fxfuse", options=STRICT | {"interpret": False})
    with fusing():
        assert compiled(*args)[1].eq(300).all()


def test_a_gpu_leaves_narrow_rows_to_eager(interpreter):
    args = [each.to("meta") for each in (torch.empty(NODES), torch.zeros(99).long(), torch.empty(99))]
    (call,) = fxfuse.explain(lambda x, index, y: x.index_add(0, index, y.exp() * 2), args).eager_calls
    assert "too narrow" in call.reason
