"""Composite ops, forward and backward."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuse
from fxfuse.backends.triton.gpu import INTERPRETER
from tests.support.agree import STRICT, assert_agrees, fusing, observe, watching
from tests.support.gpus import SMALL, planning_for

NORMS = {
    "layer": lambda: nn.LayerNorm((10, 12)),
    "layer_plain": lambda: nn.LayerNorm(12, elementwise_affine=False),
    "rms": lambda: nn.RMSNorm(12),
    "group": lambda: nn.GroupNorm(2, 8),
    "instance": lambda: nn.InstanceNorm2d(8, affine=True, track_running_stats=True),
    "batch": lambda: nn.BatchNorm2d(8),
    "batch_frozen": lambda: nn.BatchNorm2d(8).eval(),
    "softmax": lambda: nn.Softmax(1),
    "log_softmax": lambda: nn.LogSoftmax(-1),
}


def randomized(module):
    for tensor in module.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return module


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize(
    ("gpu", "layout"),
    [
        (INTERPRETER, torch.contiguous_format),
        pytest.param(SMALL, torch.contiguous_format, marks=pytest.mark.sweep),
        (SMALL, torch.channels_last),
    ],
)
def test_norms_with_their_gradients_and_running_statistics(name, gpu, layout, device):
    model = nn.Sequential(randomized(NORMS[name]()), nn.SiLU()).to(device, torch.float64)
    x = torch.randn(6, 8, 10, 12, device=device, dtype=torch.float64).contiguous(memory_format=layout)
    with planning_for(gpu):
        assert_agrees(model, [(x.requires_grad_(),), ((x * 2).detach().requires_grad_(),)])


@pytest.mark.parametrize("name", ["layer", "group", "batch", "softmax", "log_softmax"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_error_is_at_most_twice_eagers(name, dtype, device):
    model = randomized(NORMS[name]()).to(device, dtype)
    x = (torch.randn(6, 8, 10, 12, device=device) * 3 + 2).to(dtype)

    def results(model, x):
        y = model(x := x.clone().requires_grad_())
        seed = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(dtype).to(y)
        return [y, *torch.autograd.grad(y, [x, *model.parameters()], seed)]

    exact = results(copy.deepcopy(model).double(), x.double())
    with fusing():
        ours = results(torch.compile(copy.deepcopy(model), backend="fxfuse", options=STRICT), x)
    for got, eager, want in zip(ours, results(model, x), exact):
        assert got.dtype == eager.dtype and (got - want).norm() <= 2 * (eager - want).norm()


@pytest.mark.parametrize("gpu", [INTERPRETER, SMALL])
@pytest.mark.parametrize("rows", [4, 40])
def test_softmax_of_special_values(gpu, rows, device):
    x = torch.randn(rows, 1000, device=device)
    x[0], x[1, :990], x[2, 500], x[3, 7] = -math.inf, -math.inf, math.inf, math.nan
    lowest = torch.full_like(x, torch.finfo(x.dtype).min)
    with planning_for(gpu):
        assert_agrees(
            lambda x, y: (x.softmax(1), x.log_softmax(1), x.logsumexp(1), y.softmax(1)), (x, lowest)
        )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    "extras", [{}, {"ignore_index": 3, "label_smoothing": 0.1}, {"weight": True, "ignore_index": 0}]
)
@pytest.mark.parametrize("size", [(9, 300), (3, 5, 4, 6)])
def test_cross_entropy(reduction, extras, size, device):
    x = torch.randn(size, device=device, requires_grad=True)
    target = torch.randint(0, 5, (size[0], *size[2:]), device=device)
    extras = extras | ({"weight": torch.rand(size[1], device=device)} if "weight" in extras else {})
    with planning_for(SMALL):
        assert_agrees(lambda x, t: F.cross_entropy(x, t, reduction=reduction, **extras), (x, target))


def test_cross_entropy_stores_no_float32_logits():
    x = torch.empty(4096, 32000, dtype=torch.bfloat16, device="meta", requires_grad=True)
    target = torch.empty(4096, dtype=torch.int64, device="meta")
    for smoothing in (0.0, 0.1):
        fn = lambda x, t, smoothing=smoothing: F.cross_entropy(x.float(), t, label_smoothing=smoothing)
        report = fxfuse.explain(fn, (x, target), backward=True)
        assert not report.eager_calls and report.peak_bytes < 1.01 * x.nbytes


LOSSES = [
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.soft_margin_loss,
    F.binary_cross_entropy_with_logits,
]
LOSSES += [
    lambda x, y, **k: F.binary_cross_entropy(x.sigmoid(), y, **k),
    lambda x, y, **k: F.kl_div(x, y, **k),
]


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_common_losses(reduction, device):
    x, y = torch.randn(7, 30, device=device, requires_grad=True), torch.rand(7, 30, device=device)
    assert_agrees(lambda x, y: [loss(x, y, reduction=reduction) for loss in LOSSES], (x, y))


def test_activations_with_several_results(device):
    x, slope = (
        torch.randn(3, 4, 10, device=device, requires_grad=True),
        torch.rand(4, device=device, requires_grad=True),
    )
    assert_agrees(lambda x, slope: (F.glu(x), F.logsigmoid(x), F.prelu(x, slope)), (x, slope))


def test_results_have_eagers_strides_where_fake_kernels_differ(device):
    def fn(x, image):
        return F.batch_norm(x, None, None, training=True) + 1, 2**x, F.logsigmoid(x), image.roll(1, 1) * 2

    image = torch.randn(2, 4, 3, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert_agrees(fn, (torch.randn(2, 6, 4, device=device).transpose(1, 2), image))


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "RMSprop"])
@pytest.mark.parametrize("foreach", [True, False])
def test_an_optimizer_step_is_a_few_launches(kind, foreach, device):
    def train(wrap):
        torch.manual_seed(0)
        weights = [nn.Parameter(torch.randn(n, 8, device=device)) for n in range(3, 15)]
        extra = {} if kind == "AdamW" else {"momentum": 0.9}
        optimizer = getattr(torch.optim, kind)(weights, lr=0.01, foreach=foreach, **extra)
        for step in (optimizer.step, *[wrap(optimizer.step)] * 2):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            step()
        return weights

    with watching() as built:
        got = train(lambda step: torch.compile(step, backend="fxfuse", options=STRICT))
    torch.testing.assert_close(got, train(lambda step: step))
    assert 1 <= len(built.kernels) <= 3 and not built.eager_calls


FAST = STRICT | {"numerics": "fast"}


def test_fast_numerics_round_only_when_storing(device):
    x, y = (torch.randn(4096, device=device).bfloat16() for _ in range(2))
    fn = lambda x, y: (x * y + x) * y - x / 3
    with fusing():
        got = torch.compile(fn, backend="fxfuse", options=FAST)(x, y)
    exact = fn(x.double(), y.double())
    assert (got - exact).norm() < 1.05 * (exact.bfloat16() - exact).norm() < (fn(x, y) - exact).norm()


def test_fast_dropout_fuses_and_is_reproducible(device):
    fn = torch.compile(lambda x: (F.dropout(x, 0.25), F.dropout(x, 0.25)), backend="fxfuse", options=FAST)
    x = torch.ones(200, 256, device=device, requires_grad=True)
    with fusing("randint"):  # which draws the seeds
        first, second = observe(fn, (x,))["output"]
    assert torch.equal(first, observe(fn, (x,))["output"][0]) and not torch.equal(first, fn(x)[0])
    torch.testing.assert_close(first.unique().cpu(), torch.tensor([0, 4 / 3]))
    kept = first > 0
    neighbours = (kept[:, 1:] & kept[:, :-1], kept[1:] & kept[:-1], kept & (second > 0))
    assert abs(kept.float().mean() - 0.75) < 0.01 and all(
        abs(n.float().mean() - 0.75**2) < 0.01 for n in neighbours
    )
    dropped = fn(x)[0]
    assert torch.equal(torch.autograd.grad(dropped.sum(), x)[0], dropped)
    report = fxfuse.explain(
        lambda x: F.dropout(x * 2, 0.25), (x,), backward=True, options={"numerics": "fast"}
    )
    assert len(report.kernels) == 2 and report.bytes_moved < 4.01 * x.nbytes


def test_fast_random_fills_have_their_distributions(device):
    fn = lambda x: (
        torch.rand_like(x),
        torch.randn_like(x),
        torch.rand(x.shape, dtype=torch.bfloat16, device=x.device),
    )
    x = torch.empty(100_000, device=device)
    with fusing("randint"):
        uniform, normal, coarse = torch.compile(fn, backend="fxfuse", options=FAST)(x)
    assert uniform.min() >= 0 and uniform.max() < 1 and coarse.max() < 1
    assert (uniform.histc(10, 0, 1) - 10_000).abs().max() < 400
    assert abs(normal.mean()) < 0.02 and abs(normal.std() - 1) < 0.02 and abs((normal**4).mean() - 3) < 0.15
