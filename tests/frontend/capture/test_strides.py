"""Results have all of eager's strides, those of dimensions of size 1 included."""

import random

import pytest
import torch
import torch.nn.functional as F

from tests.support.agree import watching
from tests.support.scenarios import PATHS, like_eager


def results(x, y, i):
    elementwise = x + y, x + 1, y[0] * x, x.sin(), torch.where(x > 0, y, 0), x.masked_fill(y > 0, 1)
    reshaped = (x * 2).reshape(1, *x.shape), (x * 3).flatten(1, 2)
    indexed = x[:, i], (x + 2)[:, i], x.cos()[i, :, i], x.relu().view(x.shape)[:, :, i]
    rectified = F.rrelu(x, training=True), F.rrelu(y)
    others = torch.zeros_like(x), x.flip(0), x.tril(), x.roll(1, 0), x.roll((1, 2), (1, 2)), (x + 3).mul_(y)
    return *elementwise, *reshaped, *indexed, *rectified, *others


def shuffled(sizes, draw, device):
    """A slice of a tensor with its dimensions in any order."""
    order = draw.sample(range(len(sizes)), len(sizes))
    whole = torch.randn([sizes[dim] * draw.choice([1, 1, 2]) for dim in order]).to(device)
    return whole.permute([order.index(dim) for dim in range(len(sizes))])[tuple(map(slice, sizes))]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.sweep) for n in range(2, 16))])
def test_dimensions_of_size_1_have_eagers_strides(seed, path, device):
    draw = random.Random(seed)
    sizes = draw.sample([1, draw.choice([1, 7]), 2, 9], 4)
    args = shuffled(sizes, draw, device), shuffled(sizes, draw, device), torch.tensor([0, 0], device=device)
    compiled = torch.compile(
        results, backend="fxfuse", options=PATHS[path], fullgraph=True, dynamic=seed % 4 == 3
    )
    with watching() as built:
        torch.manual_seed(0)
        got = compiled(*args)
    torch.manual_seed(0)
    want = results(*args)
    assert built.kernels if path == "kernels" else built.plans
    assert {
        at: (a.stride(), b.stride()) for at, (a, b) in enumerate(zip(got, want)) if a.stride() != b.stride()
    } == {}
    torch.testing.assert_close(got, want)


@like_eager
def test_a_written_argument_keeps_its_layout_for_later_ops(compile, device):
    def fn(xs, y, i):
        a, b, c, d, e, f = xs
        written = a.zero_(), b.index_copy_(0, i, y), c.masked_fill_(y > 0, 1), d.tril_(), e.cumsum_(0), f
        f.mT.zero_()
        return [(x + 1, x.as_strided((6,), (2,)) * 2) for x in written]

    xs = [torch.randn(4, 3, 2).to(device).permute(2, 1, 0) for _ in range(6)]
    return xs, compile(fn)(xs, torch.randn(2, 3, 4).to(device), torch.tensor([1, 0], device=device))


def test_a_rewritten_value_with_a_gradient_keeps_the_stride_of_a_dimension_of_size_1():
    fn = lambda x: ((square := x.expand(3, *x.shape) ** 2), square.roll(2, 0))
    x = torch.randn(12, 1, 64).permute(2, 1, 0).requires_grad_()
    got = torch.compile(fn, backend="fxfuse", options={"fusion_threshold": 4})(x)
    assert [each.stride() for each in got] == [each.stride() for each in fn(x)]
