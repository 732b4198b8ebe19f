"""Every `_foreach` form, against the CPU's loop and against models of ATen's CUDA kernels."""

import itertools

import pytest
import torch

from fxfuse.lower.elementwise.devices import Difference
from tests.lower.calls import values
from tests.lower.test_elementwise_cuda import fma, lerp, single
from tests.support.agree import STRICT, assert_agrees, assert_same, watching

EXACT = "abs", "ceil", "floor", "frac", "neg", "reciprocal", "round", "sign", "trunc"
ROUGH = (
    *("acos", "asin", "atan", "cos", "cosh", "erf", "erfc", "exp", "expm1", "lgamma", "log", "log10"),
    *("log1p", "log2", "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh", "norm"),
)


def foreach(name):
    return getattr(torch, f"_foreach_{name}")


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float32, marks=pytest.mark.sweep)], ids=str
)
def test_arithmetic_gives_the_bits_of_the_cpus_loop(dtype, interpreter):
    binary = [foreach(name) for name in ("add", "sub", "mul", "div", "maximum", "clamp_max")]
    unary = list(map(foreach, EXACT))

    def fn(a, b, c):
        found = [op([a], other) for op in binary for other in (0.013, [0.013], [b])]
        found += [op([a]) for op in unary]
        found += [torch._foreach_mul([a], c[0]), torch._foreach_div([a], c[0])]
        for op in torch._foreach_addcmul, torch._foreach_addcdiv:
            found += [op([a], [b], [c]), op([a], [b], [c], 0.3), op([a], [b], [c], [0.3])]
        found += [torch._foreach_lerp([a], [b], weight) for weight in (0.7, [0.3], [c])]
        torch._foreach_copy_([b], [a])
        torch._foreach_zero_([c])
        return found

    assert_agrees(fn, tuple(torch.randn(256).to(dtype) for _ in "abc"), exact=True)


@pytest.mark.sweep
def test_functions_and_reductions_agree(device):
    ops = [*map(foreach, ROUGH), torch.ops.aten._foreach_max]

    def fn(a, b):
        powers = [torch._foreach_pow([a], each) for each in (0.3, [2], [b])], torch._foreach_pow(0.3, [a])
        return [op([a, b]) for op in ops], powers

    assert_agrees(fn, (torch.rand(256, device=device), torch.rand(256, device=device)))


def power(a, b):
    return (a.double() ** b.double()).float()


def larger(a, b):
    return torch.where(a.isnan() | (a > b), a, b)


# The call, and its model: a function of the operands as float32, and of r, which rounds to their dtype.
# A list with an operand that isn't dense has no kernel, and is a loop over the plain op.
CASES = {
    "divide by a number": (
        lambda a, b: torch._foreach_div([a], 0.013),
        lambda a, b, r: a * single(1 / 0.013),
    ),
    "divide by a list": (lambda a, b: torch._foreach_div([a], [0.013]), lambda a, b, r: a / single(0.013)),
    "divide in a loop": (
        lambda a, b: torch._foreach_div([a, b[::2]], [0.013, 2]),
        lambda a, b, r: a * single(1 / 0.013),
    ),
    "add a list": (lambda a, b: torch._foreach_add([a], [0.7]), lambda a, b, r: a + single(0.7)),
    "alpha": (lambda a, b: torch._foreach_sub([a], [b], alpha=0.3), lambda a, b, r: fma(b, single(-0.3), a)),
    "addcdiv": (
        lambda a, b: torch._foreach_addcdiv([a], [a], [b], [0.3]),
        lambda a, b, r: fma(single(0.3), a / b, a),
    ),
    "lerp": (lambda a, b: torch._foreach_lerp([a], [b], [0.7]), lambda a, b, r: lerp(a, b, single(0.7))),
    "maximum": (lambda a, b: torch._foreach_maximum([a], [b]), lambda a, b, r: larger(a, b)),
    "minimum": (lambda a, b: torch._foreach_minimum([a], 0), lambda a, b, r: -larger(-a, single(-0.0))),
    "clamp": (lambda a, b: torch._foreach_clamp_min([a], [-0.0]), lambda a, b, r: larger(a, single(-0.0))),
}
POWERS = {
    "exponent": (lambda a, b: torch._foreach_pow([a], 2.3), lambda a, b, r: power(a, single(2.3))),
    "root": (lambda a, b: torch._foreach_pow([a], [0.5]), lambda a, b, r: power(a, single(0.5).expand_as(a))),
    "base": (lambda a, b: torch._foreach_pow(0.999, [a]), lambda a, b, r: power(single(0.999), a)),
    "power in a loop": (
        lambda a, b: torch._foreach_pow([a, b[::2]], 2.3),
        lambda a, b, r: power(a, r(single(2.3))),
    ),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_kernels_give_the_bits_of_atens_cuda_kernels(device, dtype, monkeypatch):
    monkeypatch.setattr(Difference, "__getitem__", lambda self, ctx: self.cuda)
    cases, operands = CASES | POWERS, [values(dtype, position, dividing=True) for position in range(2)]
    everything = lambda a, b: [call(a, b)[0] for call, _ in cases.values()]
    with watching() as built:
        compiled = torch.compile(everything, backend="fxfuse", options=STRICT, fullgraph=True)
        results = compiled(*(given := [x.to(device) for x in operands]))
    assert len(built.kernels) == 1 and not built.eager_calls
    if device != "cpu" and "Stand-in" not in torch.cuda.get_device_name():  # which runs the CPU's loop
        results += everything(*given)
    for (name, (_, model)), got in zip(itertools.cycle(cases.items()), results):
        want = model(*(x.float() for x in operands), lambda x: x.to(dtype).float()).to(dtype)
        seen = lambda x, name=name: {name: [x.cpu()], "argument": [], "output": []}
        within = {"rtol": 2 * torch.finfo(torch.float32).eps, "atol": 0}
        assert_same(seen(got), seen(want), exact=name not in POWERS, **within)


def test_a_number_that_cudas_kernel_refuses_is_left_to_eager(interpreter, monkeypatch):
    monkeypatch.setattr(Difference, "__getitem__", lambda self, ctx: self.cuda)
    with watching() as built:
        compiled = torch.compile(lambda x: torch._foreach_add([x], 300), backend="fxfuse", options=STRICT)
        compiled(torch.ones(4, dtype=torch.int8))
    assert list(built.eager_calls) == ["foreach_add"]
