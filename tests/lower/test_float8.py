"""Float8 tensors in kernels: eager's bits for every value, and the ops that move them."""

import math

import pytest
import torch
import torch.nn.functional as F

from fxfuse.ir.dtypes import DTYPES, FLOAT8, HALVES
from tests.support.agree import STRICT, assert_agrees, fusing, tensors, watching

each_float8 = pytest.mark.parametrize("float8", FLOAT8, ids=str)


def every(dtype, device):
    bits = {1: torch.int8, 2: torch.int16}[dtype.itemsize]
    return torch.arange(1 << 8 * dtype.itemsize, device=device).to(bits).view(dtype)


def assert_same_bits(fn, *args, **options):
    """But for a NaN's sign and payload."""
    copies = [each.clone() for each in args]
    want = [*tensors(fn(*copies)), *copies]
    got = [
        *tensors(torch.compile(fn, backend="fxfuse", options=STRICT | options, fullgraph=True)(*args)),
        *args,
    ]
    for a, b in zip(got, want, strict=True):
        assert (a.dtype, a.stride()) == (b.dtype, b.stride())
        a, b = a.double(), b.double()
        assert ((a.view(torch.int64) == b.view(torch.int64)) | (a.isnan() & b.isnan())).all()


@each_float8
def test_every_float8_converts_as_in_eager(float8, device):
    def fn(x, small):
        floats = [x.to(dtype) for dtype in (*DTYPES, *FLOAT8) if dtype.is_floating_point]
        others = [small.to(dtype) for dtype in DTYPES if not dtype.is_floating_point]
        return floats, others, x.bool(), [x.to(half).float() * 3 for half in HALVES]

    x = every(float8, device)
    with fusing():
        assert_same_bits(fn, x, x.float().nan_to_num().clamp(0, 100).to(float8))


@each_float8
def test_every_rounding_to_float8_is_eagers(float8, device):
    # Each tie between two float8s is a bfloat16, so these float32s are on and beside all of them.
    bits = every(torch.bfloat16, device).float().view(torch.int32)
    singles = torch.cat([bits - 1, bits, bits + 1]).view(torch.float32)
    halves = [every(half, device) for half in HALVES]
    others = singles[::97].double() * (1 + 2**-40), every(torch.int16, device), singles[:9] > 0
    with fusing():
        assert_same_bits(lambda *xs: [x.to(float8) for x in xs], singles, *halves, *others)


def test_float8_elements_are_moved_and_written_in_place(device):
    def fn(cache, new, position):
        rounded = (new * 2).to(cache.dtype)
        cache[position] = rounded
        cache[1:7:2, :3] = new[:1, :3]
        cache[7] = new[0]
        joined = torch.cat([cache[position].t(), rounded.t()]), torch.stack([rounded, cache[:2]], -1)
        picked = F.embedding(position, cache), cache.index_select(1, position).repeat(2, 3)
        joined += (*picked, cache.index_put((position[:1],), rounded[0]))
        return joined, (cache.view(torch.uint8) ^ 0x80).view(cache.dtype).float(), cache.t().contiguous()

    cache = every(torch.float8_e4m3fn, device).view(8, 32)
    with fusing():
        assert_same_bits(fn, cache, torch.randn(2, 32, device=device), torch.tensor([6, 0], device=device))


@pytest.mark.parametrize("dims", [(-1,), (0, 1)], ids=["rows", "tensor"])
def test_scaling_and_quantising_stores_nothing_wider(dims, device):
    def fn(x, weight):
        y = x * weight
        scale = y.abs().amax(dims, keepdim=True).float().clamp(min=1e-12) / 448
        return (y / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale

    x, weight = (torch.randn(shape, device=device).bfloat16() for shape in [(40, 96), 96])
    with watching() as built:
        assert_same_bits(fn, x, weight, verify=True)
    assert not built.eager_calls
    written = [buffer for plan in built.plans for step in plan.program.commands for buffer in step.writes]
    assert max(buffer.nbytes for buffer in written) == x.numel()


def test_a_gradient_passes_through_float8(device):
    fn = lambda x: (x * 3).to(torch.float8_e5m2).to(x.dtype) * x
    x = torch.tensor([0.3, -1e-6, 7e4, math.inf, 11.0], device=device, requires_grad=True)
    assert_agrees(fn, (x,), exact=True)


def test_other_ops_on_float8_stay_in_eager(device):
    def fn(x, y):
        added = x.index_put((y.argmax()[None],), x[60:61], accumulate=True) if x.is_cpu else x
        return torch.where(y > 0, added, torch.zeros_like(x)).float() + 1

    with watching() as built:
        assert_same_bits(fn, every(torch.float8_e5m2, device), torch.randn(256, device=device))
    assert built.kernels and built.eager_calls["where"] == "a float8_e5m2 tensor"
