"""Every expansion, reduction and window against eager on NaN, infinities and overflow, with its gradient."""

import contextlib
import itertools
import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fxfuse.frontend.decompositions.table import CPU_DECOMPOSITIONS, DECOMPOSITIONS, RANDOM_DECOMPOSITIONS
from fxfuse.lower import reductions, windows
from fxfuse.lower.table import LOWERINGS
from tests.frontend.special_cases import CASES, CHANNELS, NORMS, SHAPE
from tests.support.agree import STRICT, assert_agrees, tensors, watching
from tests.support.devices import computing_as_cuda

aten = torch.ops.aten
# Eager on the CPU never calls these, so each has a test of its own.
ONLY_ON_CUDA = {aten._fused_rms_norm.default, aten._fused_rms_norm_backward.default}
FAMILIES = reductions.__name__, windows.__name__
COMBINING = {
    op for op, entry in LOWERINGS.items() if getattr(entry.lower, "func", entry.lower).__module__ in FAMILIES
}


@contextlib.contextmanager
def recording_ops():
    """The ops whose expansion or lowering has been called."""
    seen = set()

    def noting(op, function):
        return lambda *args, **kwargs: (seen.add(op), function(*args, **kwargs))[1]

    with contextlib.ExitStack() as stack:
        for table in (DECOMPOSITIONS, CPU_DECOMPOSITIONS, RANDOM_DECOMPOSITIONS):
            stack.enter_context(mock.patch.dict(table, {op: noting(op, fn) for op, fn in table.items()}))
        lowerings = {op: replace(entry, lower=noting(op, entry.lower)) for op, entry in LOWERINGS.items()}
        stack.enter_context(mock.patch.dict(LOWERINGS, lowerings))
        yield seen


def plantings(dtype, thorough):
    """Which operand gets which value."""
    largest = torch.finfo(dtype).max
    square_overflows, exp_overflows = 2 * largest**0.5, -2 * math.log(largest)
    values = {"x": [math.nan, math.inf, -math.inf, largest], "gradient": [math.inf]}
    more = {
        "x": [-largest, square_overflows, exp_overflows],
        "y": [math.nan, math.inf, largest],
        "w": [math.nan, math.inf, square_overflows],
        "gradient": [math.nan, largest / 64],
    }
    tables = [values, more] if thorough else [values]
    return [(role, value) for table in tables for role in table for value in table[role]]


def operands(role, value, dtype):
    torch.manual_seed(0)
    x, y, w = (torch.randn(shape).to(dtype) for shape in (SHAPE, SHAPE, CHANNELS))
    if role == "w":
        w[1] = value
    elif role != "gradient":
        image = x if role == "x" else y
        image[1, 1, 1, 2] = image[2, 0, 2] = value  # alone, and as a whole row
        if math.isinf(value):
            image[2, 0, 3, :2] = torch.tensor([value, -value])
    return x, y, w


def all_cases(operands_of_each):
    return [tensors(case(*own)) for case, own in zip(CASES.values(), operands_of_each)]


def outcomes(fn, role, value, dtype, device, widened=False):
    """Each case's results and gradients, in float64."""
    given = [each.to(device, torch.float64 if widened else dtype) for each in operands(role, value, dtype)]
    leaves = [[each.clone().requires_grad_() for each in given] for _ in CASES]
    results = fn(leaves)
    roots = [result for result in tensors(results) if result.requires_grad]
    seeds = [torch.randn(root.shape).to(dtype).to(root) for root in roots]
    for seed in seeds if role == "gradient" else ():
        seed.view(-1)[seed.numel() // 2] = value
    torch.autograd.backward(roots, seeds)
    gradients = [[torch.zeros_like(x) if x.grad is None else x.grad for x in own] for own in leaves]
    return [[each.detach().double() for each in (*a, *b)] for a, b in zip(results, gradients)]


def agreeing(name, found, eager, exact, planted, dtype):
    """Which elements are as they should be."""
    tolerance, rounded = max(16 * torch.finfo(dtype).eps, 1e-4), exact.to(dtype).double()
    # Each of a norm's results is a difference of terms as large as its largest.
    scale = rounded.nan_to_num(0, 0, 0).abs().max().clamp(min=1).item() if name in NORMS else 1
    close = lambda a, b: torch.isclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    if name not in NORMS:  # where eager is finite, it may be the less accurate
        return close(found, eager) | (eager.isfinite() & close(found, rounded))
    # Each of a norm's kernels has its own order of steps. That decides between NaN and an infinity, and what
    # follows an overflow on the way. No wider dtype shows float64's: test_statistics.py has formulas for it.
    neither_finite = ~found.isfinite() & ~eager.isfinite()
    if dtype == torch.float64:
        overflowed = math.isfinite(planted) and math.isinf(planted * planted)
    else:
        overflowed = rounded.isfinite() & (close(found, rounded) | ~close(eager, rounded))
    return close(found, eager) | neither_finite | overflowed


@pytest.mark.parametrize(
    ("dtype", "thorough"),
    [
        (torch.float32, False),
        *(
            pytest.param(dtype, True, marks=pytest.mark.sweep)
            for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
        ),
    ],
    ids=str,
)
def test_every_expansion_reduction_and_window_has_eagers_nans_and_infinities(dtype, thorough, device):
    compiled = torch.compile(all_cases, backend="fxfuse", options=STRICT, fullgraph=True)
    wrong = []
    with watching() as built, recording_ops() as seen:
        for role, value in plantings(dtype, thorough):
            setting = role, value, dtype, device
            runs = outcomes(compiled, *setting), outcomes(all_cases, *setting)
            for name, *results in zip(CASES, *runs, outcomes(all_cases, *setting, widened=True)):
                for position, (found, eager, exact) in enumerate(zip(*results)):
                    if (bad := ~agreeing(name, found, eager, exact, value, dtype)).any():
                        first = f"{found[bad][0]}, not {eager[bad][0]}"
                        wrong.append(f"{name}, tensor {position}, with {value} in {role}: {first}")
    assert not wrong, "\n".join(wrong)
    assert not built.eager_calls
    assert not (DECOMPOSITIONS.keys() | COMBINING) - ONLY_ON_CUDA - seen, "these ops need a case"


def test_sixteen_bit_losses_overflow_where_eagers_do(device):
    def fn(x, y):
        likelihood = F.nll_loss(x[None], y[:1].long() * 0, y.detach().abs() + 300, reduction="sum")
        return F.mse_loss(x, y), F.huber_loss(x * 100, y, delta=4.0), F.soft_margin_loss(x, y + 1), likelihood

    x = torch.tensor([-300.0, 1, 2, 3] * 4, dtype=torch.float16, device=device, requires_grad=True)
    y = torch.zeros(16, dtype=torch.float16, device=device)
    assert all(loss.isinf() for loss in fn(x, y))
    assert_agrees(fn, (x, y))


def special_rows(device):
    x = torch.randn(5, 12, device=device)
    x[0, 3], x[1, 3], x[2, 3], x[3] = math.nan, math.inf, -math.inf, 1e30
    return x


def test_the_fused_rms_norm_of_cuda_has_the_nans_of_its_definition(device):
    def fused(x, weight, seed):
        result, rstd = DECOMPOSITIONS[aten._fused_rms_norm.default](x, [12], weight, 1e-5)
        backward = DECOMPOSITIONS[aten._fused_rms_norm_backward.default]
        return result, *backward(seed, x, [12], rstd, weight, [True, True])

    x, weight = special_rows(device).requires_grad_(), torch.randn(12, device=device, requires_grad=True)
    result, seed = F.rms_norm(x, [12], weight, 1e-5), torch.randn_like(x)
    args = x.detach(), weight.detach(), seed
    want = result.detach(), *torch.autograd.grad(result, (x, weight), seed)
    torch.testing.assert_close(fused(*args), want, equal_nan=True)


def test_on_cuda_the_mean_likelihood_of_a_lone_sample_is_unweighted(device):
    """As `nll_loss_forward_reduce_cuda_kernel_1d` in ATen's Loss.cu has it."""
    fn = lambda x, targets, weight: torch.stack([F.nll_loss(x, t, weight, ignore_index=3) for t in targets])
    x, weight = torch.tensor([[1.0, 2, 3, 4], [2, 0, math.inf, 1]], device=device)
    with computing_as_cuda(), watching() as built:
        found = torch.compile(fn, backend="fxfuse", options=STRICT)(x, torch.arange(4, device=device), weight)
    assert built.kernels and not built.eager_calls
    torch.testing.assert_close(found.cpu(), torch.tensor([-1, math.nan, -3, 0]), equal_nan=True)


def test_fast_random_ops_keep_or_ignore_special_values_as_eagers_do(device):
    def fn(x):
        fills = [x.clone().uniform_(), x.clone().normal_(), aten.bernoulli.p(x, 0.5)]
        fills += [draw(x.shape, device=x.device) for draw in (torch.rand, torch.randn)]
        return torch.native_dropout(x, 0.5, True), [*fills, torch.rand_like(x), torch.randn_like(x)]

    x = special_rows(device).repeat(8, 1)
    with watching() as built, recording_ops() as seen:
        (dropped, kept), fills = torch.compile(fn, backend="fxfuse", options=STRICT | {"numerics": "fast"})(x)
    assert RANDOM_DECOMPOSITIONS.keys() <= seen and set(built.eager_calls) <= {"randint"}
    torch.testing.assert_close(dropped, x * kept * 2, equal_nan=True)
    assert all(fill.isfinite().all() for fill in fills)


@pytest.mark.parametrize("options", [{}, STRICT], ids=["eager calls", "kernels"])
def test_an_infinite_gradient_of_a_maximum_reaches_other_elements_only_as_in_eager(options, device):
    fn = lambda x: x.max().sqrt() + (x.min() + 2).sqrt() + (x.median() + 1).sqrt()
    x = torch.tensor([0.0, -1, -2, -0.5, -1.5], device=device, requires_grad=True)
    found, want = (
        torch.autograd.grad(f(x), x) for f in (torch.compile(fn, backend="fxfuse", options=options), fn)
    )
    torch.testing.assert_close(found, want, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32], ids=str)
def test_nearest_upsampling_picks_eagers_source(dtype, device):
    """From 14 to 46, position 23 has another source in float32 than in float64."""
    image = lambda channels, *size: torch.rand(1, channels, *size, dtype=dtype, device=device)
    channels_last = lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1)
    calls = [(image(1, 14), (46,)), (image(2, 2, 14), (82, 46)), (image(2, 2, 14), (83, 46))]
    for channels, depth in itertools.product((3, 4), ((), (2,))):
        calls.append((channels_last(image(channels, *depth, 2, 14)), (*depth, 83, 46)))
    images, sizes = zip(*calls)
    fn = lambda *images: [F.interpolate(x, size) * 2 + 1 for x, size in zip(images, sizes)]
    assert_agrees(fn, images, exact=True)


@pytest.mark.parametrize("loss", [F.huber_loss, F.soft_margin_loss])
def test_a_wider_target_does_not_widen_these_losses(loss, device):
    fn, x, y = lambda x, y: loss(x, y) * 2, torch.randn(8, device=device), torch.rand(8, device=device)
    found = torch.compile(fn, backend="fxfuse", options=STRICT)(x, y.double())
    torch.testing.assert_close(found, fn(x, y.double()))
    with torch.autocast(device, torch.bfloat16):
        assert_agrees(fn, (x.bfloat16(), y))
