"""The CUDA column of the table of differences, against models of ATen's CUDA kernels.

Without a GPU the interpreter runs that column. With one, each model is held against eager as well.
"""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fxfuse.backends.triton.interpreter import rounding
from fxfuse.lower import trial
from fxfuse.lower.elementwise.devices import Difference
from tests.lower.calls import values
from tests.support.agree import STRICT, assert_same, watching

aten = torch.ops.aten


def single(number):
    return torch.tensor(number, dtype=torch.float32)


def fma(*operands):
    arrays = (x.contiguous().numpy() for x in torch.broadcast_tensors(*operands))
    with np.errstate(all="ignore"):
        return torch.from_numpy(rounding.fma(*arrays)).float()


def ordered_maximum(a, b):
    return torch.where(a == b, torch.where(a.signbit(), b, a), torch.maximum(a, b))


def clamp_min(x, low):
    return (
        ordered_maximum(x, low)
        if torch.__version__ < "2.14"
        else torch.where((x < low) | low.isnan(), low, x)
    )


def floor_divide(a, b, over_b, r):
    with np.errstate(all="ignore"):
        remainder = torch.from_numpy(np.fmod(a.numpy(), b.numpy()))
    near = over_b(a - remainder) - ((remainder != 0) & ((b < 0) != (remainder < 0))).float()
    whole = r(near.floor())
    whole = torch.where(near == 0, torch.zeros_like(a).copysign(over_b(a)), whole + (near - whole > 0.5))
    return torch.where(b == 0, a / b, whole)


def lerp(a, b, weight):
    return torch.where(weight.abs() < 0.5, fma(weight, b - a, a), fma(-(b - a), 1 - weight, b))


# The call, and its model: a function of the operands as float32, and of r, which rounds to their dtype.
CASES = {
    "add a number": (lambda a, b, c: a + 0.7, lambda a, b, c, r: a + single(0.7)),
    "subtract from a number": (lambda a, b, c: 0.7 - a, lambda a, b, c, r: single(0.7) - a),
    "alpha": (lambda a, b, c: a.sub(b, alpha=0.3), lambda a, b, c, r: fma(b, single(-0.3), a)),
    "a number first": (lambda a, b, c: torch.mul(0.7, a), lambda a, b, c, r: a * single(0.7)),
    "a 0-d factor": (lambda a, b, c: a * (c[-1].float() + 0.001), lambda a, b, c, r: a * r(c[-1] + 0.001)),
    "a 0-d divisor": (lambda a, b, c: a / (c[-1].float() + 0.001), lambda a, b, c, r: a / r(c[-1] + 0.001)),
    # The float32 reciprocal of 0.013 is not its float64 reciprocal, rounded.
    "divide": (lambda a, b, c: a / 0.013, lambda a, b, c, r: a * single(1 / 0.013)),
    "divide by zero": (lambda a, b, c: a / -0.0, lambda a, b, c, r: a * -torch.inf),
    "truncate": (
        lambda a, b, c: a.div(0.013, rounding_mode="trunc"),
        lambda a, b, c, r: (a * (1 / single(0.013))).trunc(),
    ),
    "floor by a number": (
        lambda a, b, c: a // 0.013,
        lambda a, b, c, r: floor_divide(a, single(0.013), lambda x: x * (1 / single(0.013)), r),
    ),
    "floor": (
        lambda a, b, c: a // (b / 64),
        lambda a, b, c, r: floor_divide(a, r(b / 64), lambda x: x / r(b / 64), r),
    ),
    "addcmul": (lambda a, b, c: a.addcmul(b, c), lambda a, b, c, r: fma(b, c, a)),
    "scaled addcmul": (
        lambda a, b, c: a.addcmul(b, c, value=0.3),
        lambda a, b, c, r: fma(single(0.3), b * c, a),
    ),
    "addcdiv": (lambda a, b, c: a.addcdiv(b, c, value=0.3), lambda a, b, c, r: fma(single(0.3), b / c, a)),
    "lerp": (torch.lerp, lambda a, b, c, r: lerp(a, b, c)),
    "cube": (lambda a, b, c: a**3, lambda a, b, c, r: r(a * a) * a),
    "inverse square": (lambda a, b, c: a**-2, lambda a, b, c, r: 1 / r(a * a)),
    "decimals": (lambda a, b, c: a.round(decimals=3), lambda a, b, c, r: r(a * 1000).round() / 1000),
    "maximum": (lambda a, b, c: a.maximum(b), lambda a, b, c, r: ordered_maximum(a, b)),
    "relu": (lambda a, b, c: a.relu(), lambda a, b, c, r: clamp_min(a, single(0))),
    "clamp": (torch.clamp, lambda a, b, c, r: -clamp_min(-clamp_min(a, b), -c)),
    "a wide bound": (lambda a, b, c: a.clamp(max=1e5), lambda a, b, c, r: a.clamp(max=1e5)),
    "threshold": (
        lambda a, b, c: F.threshold(a, 0.7, 3),
        lambda a, b, c, r: torch.where(a <= r(single(0.7)), 3, a),
    ),
    "softshrink": (
        lambda a, b, c: F.softshrink(a, 0.7),
        lambda a, b, c, r: torch.where(a.abs() <= r(single(0.7)), 0, a - r(single(0.7)).copysign(a)),
    ),
    "hardswish": (lambda a, b, c: F.hardswish(a), lambda a, b, c, r: a * (a + 3).clamp(0, 6) * single(1 / 6)),
    "sigmoid gradient": (lambda a, b, c: aten.sigmoid_backward(a, b), lambda a, b, c, r: r(a * r(1 - b)) * b),
    "tanh gradient": (
        lambda a, b, c: aten.tanh_backward(a, b),
        lambda a, b, c, r: a * (fma(-b, b, single(1)) if r(single(0.7)) == 0.7 else r(1 - r(b * b))),
    ),
    "logit gradient": (
        lambda a, b, c: aten.logit_backward(a, b, 0.001),
        lambda a, b, c, r: torch.where((b < 0.001) | (b > 1 - single(0.001)), 0, a / (b * (1 - b))),
    ),
    "hardtanh gradient": (
        lambda a, b, c: aten.hardtanh_backward(a, b, -1, 0.7),
        lambda a, b, c, r: torch.where((b <= -1) | (b >= 0.7), 0, a),
    ),
    "dropout gradient": (
        lambda a, b, c: aten.native_dropout_backward(a, b > 0, 1 / 0.7),
        lambda a, b, c, r: (b > 0) * a * single(1 / 0.7),
    ),
}


def everything(*operands):
    return [call(*operands) for call, _ in CASES.values()]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_kernels_give_the_bits_of_atens_cuda_kernels(device, dtype, monkeypatch):
    monkeypatch.setattr(Difference, "__getitem__", lambda self, ctx: self.cuda)
    monkeypatch.setattr(trial, "can_ask", lambda target: device != "cpu")  # the CPU rejects the wide bound
    operands = [values(dtype, position, dividing=True) for position in range(3)]
    given = [x.to(device) for x in operands]
    # Rules take the CPU for what it is, so they would rewrite some of these for it.
    options = STRICT | {"max_rewrites": 0}
    with watching() as built:
        runs = [torch.compile(everything, backend="fxfuse", options=options, fullgraph=True)(*given)]
    assert built.kernels and not built.eager_calls
    if device != "cpu":
        runs.append(everything(*given))
    for results in runs:
        for (name, (_, model)), got in zip(CASES.items(), results):
            want = model(*(x.float() for x in operands), lambda x: x.to(dtype).float()).to(dtype)
            seen = lambda x, name=name: {name: [x.cpu()], "argument": [], "output": []}
            assert_same(seen(got), seen(want), exact=True)


def test_the_divisor_in_those_cases_tells_the_two_reciprocals_apart():
    assert single(1 / 0.013) != 1 / single(0.013)
