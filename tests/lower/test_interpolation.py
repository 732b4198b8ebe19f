"""Linear resizing and its gradient, against eager."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.support.agree import STRICT, assert_agrees, fusing, observe

MODES = {3: "linear", 4: "bilinear", 5: "trilinear"}


def resize(**how):
    return lambda x: F.interpolate(x, mode=MODES[x.ndim], **how) * 2


@pytest.mark.parametrize(
    ("shape", "how"),
    [
        ((2, 3, 5, 6), {"scale_factor": 2}),
        ((2, 3, 5, 6), {"size": (13, 4), "align_corners": True}),
        pytest.param((1, 2, 1, 9), {"size": (4, 1), "align_corners": True}, marks=pytest.mark.sweep),
        ((2, 3, 50), {"scale_factor": 1.37}),
        pytest.param((1, 2, 3, 4, 7), {"scale_factor": (2, 3, 0.4)}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_resizing_and_its_gradient(shape, how, device):
    x = torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True)
    assert_agrees(resize(**how), (x,))


@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.float32, marks=pytest.mark.sweep), torch.bfloat16], ids=str
)
def test_it_has_at_most_twice_eagers_error(dtype, device):
    fn = resize(size=(23, 90))
    x = torch.randn(2, 8, 10, 37, device=device).to(dtype, memory_format=torch.channels_last).requires_grad_()
    with fusing():
        got = observe(torch.compile(fn, backend="fxfuse", options=STRICT), (x,))
    want, exact = observe(fn, (x,)), observe(fn, (x.detach().double().requires_grad_(),))
    assert got["output"][0].stride() == want["output"][0].stride()
    for role in "output", "gradient":
        (a,), (b,), (c,) = got[role], want[role], exact[role]
        assert (a - c).norm() <= 2 * (b - c).norm()


def test_a_cpu_resizes_along_rows_first():
    x = torch.randn(2, 8, 30, 40, dtype=torch.float64, requires_grad=True)
    built = assert_agrees(resize(size=(77, 90)), (x,), options={"interpret": False})
    assert any(buffer.sizes == (2, 8, 30, 90) for buffer in built.tiles[0].kernel.writes)


def test_an_image_with_few_channels_keeps_them_last(device):
    modes = "nearest", "nearest-exact", "bilinear", "bicubic"
    fn = lambda x: [F.interpolate(x, scale_factor=2, mode=mode) + 1 for mode in modes]
    x = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert_agrees(fn, (x,), eager={"upsample_nearest_exact2d", "upsample_bicubic2d"})


def test_values_that_are_not_finite_spread_as_in_eager(device):
    fn = lambda x, y: F.interpolate(x, scale_factor=2, mode="bilinear") * y
    x, y = torch.randn(1, 4, 5, 6, device=device), torch.randn(1, 4, 10, 12, device=device)
    for image in x[0], y[0]:
        image[0, 0, 0], image[1, 1, 1], image[2, 3, 3] = math.inf, -math.inf, math.nan
    assert_agrees(fn, (x.requires_grad_(), y))


def test_dynamic_sizes_fuse_in_the_forward(device):
    calls = [(torch.randn(2, 3, *sides, device=device),) for sides in [(4, 5), (7, 2)]]
    fn = lambda x: F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True) * 2
    assert_agrees(fn, calls, dynamic=True)


@pytest.mark.sweep
@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("source", [1, 2, 3, 7, 16, 31])
def test_the_gradient_finds_every_reader(source, align_corners, device):
    sizes = [size for size in range(1, min(source * 8, 70)) if size != source]
    fn = lambda *xs: [resize(size=size, align_corners=align_corners)(x) for x, size in zip(xs, sizes)]
    assert_agrees(fn, tuple(torch.randn(1, 2, source, device=device, requires_grad=True) for _ in sizes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_nearest_repeats_follow_eagers_rounded_ratio(dtype, device):
    """1/41 rounds down in float32, so its copies aren't shared out evenly as those of 3 are."""
    fn = lambda x: [F.interpolate(x * n, scale_factor=n) + F.interpolate(x, 9 * n) for n in (3, 41, 49)]
    assert_agrees(fn, (torch.rand(1, 2, 9, dtype=dtype, device=device),), exact=True)
