"""Models of ATen's CUDA kernels, for the elementwise ops whose bits differ from those of its CPU kernels.

The stand-in GPU runs eager ops on the CPU, and these correct them. They are written from the same reading of
ATen's source as fxfuse's lowerings. So they can show that compiled code does what was meant, and only a GPU
can show that the reading is right.

A model takes the op's arguments, with numbers for 0-d CPU tensors. It gives None if the CPU's bits will do.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch

from fxfuse.ir.dtypes import INTEGERS
from tests.support.ptx import floats

MODELS = {}


def models(names):
    def register(model):
        MODELS.update(dict.fromkeys(names.split(), model))
        return model

    return register


@dataclass(frozen=True)
class Types:
    """Of one call, whose result has this dtype."""

    dtype: torch.dtype

    @property
    def half(self):
        return self.dtype.itemsize == 2

    def wide(self, x):
        """As the kernel computes with it. Only a tensor is rounded to the result's dtype first."""
        opmath = torch.float32 if self.half else self.dtype
        return (x.to(self.dtype) if torch.is_tensor(x) else _exact(x)).to(opmath)

    def round(self, x):
        return self.wide(x if torch.is_tensor(x) else _exact(x))


def _exact(number):
    return torch.tensor(number, dtype=torch.float64 if isinstance(number, float) else torch.int64)


def _through_numpy(function, *operands):
    broadcast = torch.broadcast_tensors(*operands)
    with np.errstate(all="ignore"):
        result = function(*(x.detach().flatten().numpy() for x in broadcast))
    return torch.from_numpy(result).to(operands[0].dtype).view(broadcast[0].shape)


def fma(a, b, c):
    return _through_numpy(floats.fma64 if a.dtype == torch.float64 else floats.fma32, a, b, c)


def _are_plain(*operands):
    return all(torch.is_tensor(x) and x.ndim for x in operands)


@models("add")
def add(t, a, b, alpha=1):
    if alpha in (1, -1):
        return None if _are_plain(a, b) or not t.half else t.wide(a) + t.wide(b) * alpha
    return fma(t.wide(b), t.wide(alpha), t.wide(a))


models("sub")(lambda t, a, b, alpha=1: add(t, a, b, -alpha))
models("rsub")(lambda t, a, b, alpha=1: add(t, b, a, -alpha))
models("mul")(lambda t, a, b: None if _are_plain(a, b) or not t.half else t.wide(a) * t.wide(b))


@models("div")
def div(t, dividend, divisor, rounding_mode=None):
    """By a number, it multiplies by the reciprocal."""
    is_number = not torch.is_tensor(divisor)
    if rounding_mode is None and _are_plain(dividend, divisor):
        return None
    a, b = t.wide(dividend), t.wide(divisor)
    if rounding_mode is None:
        return a * (1 / _exact(divisor).double()).to(a.dtype) if is_number else a / b
    over_b = (lambda x: x * (1 / b)) if is_number else (lambda x: x / b)
    if rounding_mode == "trunc":
        return (over_b(a) if is_number else t.round(a / b)).trunc()
    remainder = _through_numpy(np.fmod, a, b)
    near = over_b(a - remainder) - ((remainder != 0) & ((b < 0) != (remainder < 0))).to(a.dtype)
    whole = t.round(near.floor())
    whole = torch.where(near == 0, torch.zeros_like(near).copysign(over_b(a)), whole + (near - whole > 0.5))
    return torch.where(b == 0, a / b, whole)


models("floor_divide")(lambda t, a, b: div(t, a, b, "floor"))


@models("addcmul")
def addcmul(t, *operands, value=1):
    x, a, b = map(t.wide, operands)
    return fma(a, b, x) if value == 1 else fma(t.wide(value), a * b, x)


@models("addcdiv")
def addcdiv(t, *operands, value=1):
    x, a, b = map(t.wide, operands)
    return fma(t.wide(value), a / b, x)


@models("lerp")
def lerp(t, *operands):
    a, b, weight = map(t.wide, operands)
    return torch.where(weight.abs() < 0.5, fma(weight, b - a, a), fma(-(b - a), 1 - weight, b))


@models("pow")
def power(t, base, exponent):
    if torch.is_tensor(exponent) or not torch.is_tensor(base):
        return None
    x = t.wide(base)
    formulas = {
        0.5: lambda: x.double().sqrt(),
        -0.5: lambda: 1 / x.double().sqrt(),
        -1: lambda: 1 / x,
        3: lambda: t.round(x * x) * x,
        -2: lambda: 1 / t.round(x * x),
    }
    return formulas[exponent]() if exponent in formulas else None


@models("round")
def round_to(t, x, decimals=0):
    x, power = t.wide(x), t.round(10.0 ** abs(decimals))
    return t.round(x / power).round() * power if decimals < 0 else t.round(x * power).round() / power


@models("maximum")
def maximum(t, a, b):
    """-0.0 is less than 0.0."""
    a, b = t.wide(a), t.wide(b)
    return torch.where(a == b, torch.where(a.signbit(), b, a), torch.maximum(a, b))


@models("minimum")
def minimum(t, a, b):
    return -maximum(t, -t.wide(a), -t.wide(b))


@models("clamp")
def clamp(t, x, min=None, max=None):
    if torch.is_tensor(min if max is None else max if min is None else None):
        return maximum(t, x, min) if max is None else minimum(t, x, max)
    x, exact = t.wide(x), Types(t.wide(x).dtype)
    for bound, ordered, beyond in (min, maximum, torch.lt), (max, minimum, torch.gt):
        if bound is not None:
            bound = t.wide(bound)
            keeping_zero = torch.where(beyond(x, bound) | bound.isnan(), bound, x)
            x = ordered(exact, x, bound) if torch.__version__ < "2.14" else keeping_zero
    return x


models("clamp_min")(lambda t, x, min: clamp(t, x, min=min))
models("clamp_max")(lambda t, x, max: clamp(t, x, max=max))
models("relu")(lambda t, x: clamp(t, x, min=0))
models("hardtanh")(lambda t, x, min_val=-1, max_val=1: clamp(t, x, min_val, max_val))


@models("threshold")
def threshold(t, x, at, value):
    return torch.where(t.wide(x) <= t.round(at), t.round(value), t.wide(x))


models("threshold_backward")(lambda t, grad, x, at: torch.where(t.wide(x) <= t.round(at), 0, t.wide(grad)))


@models("softshrink")
def softshrink(t, x, lambd=0.5):
    x, by = t.wide(x), t.round(lambd)
    return torch.where(x.abs() <= by, 0, x - by.copysign(x))


@models("hardshrink_backward softshrink_backward")
def shrink_backward(t, grad, x, lambd):
    return torch.where(t.wide(x).abs() <= t.round(lambd), 0, t.wide(grad))


_ONE_SIXTH = float(np.float32(1 / 6))
models("hardsigmoid")(lambda t, x: (t.wide(x) + 3).clamp(0, 6) * _ONE_SIXTH)
models("hardswish")(lambda t, x: t.wide(x) * (t.wide(x) + 3).clamp(0, 6) * _ONE_SIXTH)


@models("hardswish_backward")
def hardswish_backward(t, grad, x):
    grad, x = t.wide(grad), t.wide(x)
    return torch.where(x <= -3, 0, torch.where(x < 3, grad * (x / 3 + 0.5), grad))


@models("hardtanh_backward")
def hardtanh_backward(t, *operands):
    grad, x, low, high = map(t.wide, operands)
    return torch.where((x <= low) | (x >= high), 0, grad)


@models("elu_backward")
def elu_backward(t, grad, alpha, scale, input_scale, is_result, x):
    on_cpu = torch.ops.aten.elu_backward(grad, alpha, scale, input_scale, is_result, x)
    return torch.where(x.isnan(), t.wide(grad) * t.wide(scale), t.wide(on_cpu))


@models("sigmoid_backward")
def sigmoid_backward(t, grad, y):
    return t.round(t.wide(grad) * t.round(1 - t.wide(y))) * t.wide(y)


@models("tanh_backward")
def tanh_backward(t, grad, y):
    grad, y = t.wide(grad), t.wide(y)
    return grad * (t.round(1 - t.round(y * y)) if t.half else fma(-y, y, t.wide(1)))


# The CPU's overflow too soon.
models("sinh")(lambda t, x: t.wide(x).double().sinh())
models("cosh")(lambda t, x: t.wide(x).double().cosh())


@models("gelu")
def gelu(t, x, approximate="none"):
    """Some CPUs' library gives NaN for infinity, and overflows before it."""
    x = t.wide(x)
    return None if approximate == "tanh" else x * 0.5 * (1 + (x * math.sqrt(0.5)).erf())


@models("logit")
def logit(t, x, eps=None):
    x = t.wide(x)
    if eps is not None and eps >= 0:
        low = t.wide(eps)
        x = torch.where(x < low, low, torch.where(x > 1 - low, 1 - low, x))
    return (x / (1 - x)).log()


@models("logit_backward")
def logit_backward(t, grad, x, eps=None):
    x, clipped = t.wide(x), eps is not None and eps >= 0
    low = t.wide(eps if clipped else 0)
    return torch.where((x < low) | (x > 1 - low), 0 if clipped else math.nan, t.wide(grad) / (x * (1 - x)))


models("native_dropout_backward")(lambda t, grad, mask, scale: t.wide(mask) * t.wide(grad) * t.wide(scale))


def to_integer(x, dtype):
    """Out of range, CUDA's conversion saturates. A narrow type is converted to through a wide one."""
    wide = np.dtype(np.int64 if dtype in (torch.int64, torch.uint8) else np.int32)
    values = (x if x.dtype == torch.float64 else x.float()).detach().trunc().numpy()
    with np.errstate(all="ignore"):
        return torch.from_numpy(np.asarray(floats.to_integer(values, wide))).to(dtype)


def _result_dtype(name, args):
    operands = [x for x in args if torch.is_tensor(x)]
    if name in ("add", "sub", "rsub", "mul", "div", "floor_divide", "pow"):
        return torch.result_type(*args[:2])
    floating = [x for x in operands if x.is_floating_point()] or operands
    shaped = [x for x in floating if x.ndim] or floating
    return functools.reduce(torch.promote_types, (x.dtype for x in shaped))


def call(op, args, kwargs, host_scalars=()):
    """An op's CPU kernel, with the values of its CUDA kernel. `host_scalars` are the 0-d CPU tensors."""
    name = op.__name__.partition(".")[0].removesuffix("_")
    if name == "copy" and args[1].is_floating_point() and args[0].dtype in INTEGERS:
        return args[0].copy_(to_integer(args[1], args[0].dtype))
    if name not in MODELS:
        return op(*args, **kwargs)
    operands = [x.item() if any(x is each for each in host_scalars) else x for x in args]
    options = {key: value for key, value in kwargs.items() if key not in ("out", "grad_input")}
    dtype = _result_dtype(name, args)
    is_true_division = name == "div" and not options.get("rounding_mode")
    promotes = (
        is_true_division
        or name in ("logit", "sinh", "cosh")
        or (name.startswith("clamp") and _has_floats(operands))
    )
    dtype = torch.get_default_dtype() if promotes and not dtype.is_floating_point else dtype
    try:
        values = MODELS[name](Types(dtype), *operands, **options) if dtype.is_floating_point else None
    except RuntimeError:  # the CPU's kernel will say what is wrong with the call
        values = None
    if values is not None and name.startswith(("clamp", "hardtanh")):  # whose bounds the CPU's would refuse
        args = [x if x is None or torch.is_tensor(x) else Types(dtype).round(x).item() for x in args]
    result = op(*args, **kwargs)
    return result if values is None else result.copy_(values.to(dtype))


def _has_floats(operands):
    return any(x.is_floating_point() if torch.is_tensor(x) else isinstance(x, float) for x in operands)
