"""Every entry of the elementwise table against eager, on every dtype that it takes."""

import math
import random
import re
from itertools import islice

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.lower.elementwise import ELEMENTWISE
from tests.lower.calls import ALL_DTYPES, FLOATS, NUMBERS, Tensors, draw, together, traced_dtype, values
from tests.support.agree import STRICT, assert_agrees, watching

aten = torch.ops.aten

# An op that is in neither list must give eager's very bits.
TRANSCENDENTAL = """
    sqrt rsqrt exp exp2 expm1 log log2 log10 log1p erf erfc erfinv special_erfcx lgamma pow hypot ldexp
    sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh sigmoid silu mish softplus elu celu sinc
    xlogy special_xlog1py special_entr logit softplus_backward log_sigmoid_backward elu_backward fmax fmin
""".split()  # noqa: SIM905  C leaves the sign of fmax(0.0, -0.0) open, and the CPU's sqrt is not IEEE's.
CANCELLING = ["gelu", "gelu_backward", "silu_backward", "mish_backward", "logaddexp", "logaddexp2"]
# The reasons for which a call that eager accepts may be left to it.
EXCUSES = ("an integer power needs", "from element to element", "may overflow", "no kernel for", "by zero")


@pytest.fixture(autouse=True)
def atens_own_kernels(monkeypatch):
    """oneDNN's GELU of infinity is NaN on some CPUs, and infinity on others."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def tolerance(name, dtype):
    if not dtype.is_floating_point or name not in TRANSCENDENTAL + CANCELLING:
        return (("exact", True),)
    limits = torch.finfo(dtype)
    ulps = 2 if dtype.itemsize == 2 else 8
    if name in TRANSCENDENTAL:
        return ("rtol", ulps * limits.eps), ("atol", limits.tiny)
    # Their terms cancel, so their errors go by the size of those terms, as eager's do.
    noise = 128 * min(limits.eps, torch.finfo(torch.float32).eps)
    return ("rtol", max(ulps * limits.eps, noise)), ("atol", noise)


def is_fused(call, tensors):
    """False if eager or tracing rejects the call, or the table declines it for a good reason."""
    if isinstance(result := call.eager(tensors), Exception) or traced_dtype(call) is None:
        return False
    reason = call.refusal(result.dtype, tensors.device)
    assert reason is None or any(excuse in reason for excuse in EXCUSES), f"{call}: {reason}"
    return reason is None


def one_call_of_each(dtype, tensors):
    rng = random.Random(str(dtype))
    defaults = dtype in (torch.float16, torch.float64, torch.int16)  # the others draw their parameters
    for op in ELEMENTWISE:
        attempts = (draw(op, dtype, tensors.device, rng, defaults=defaults or i == 3) for i in range(4))
        yield from islice((call for call in attempts if is_fused(call, tensors)), 1)


def check(calls, tensors):
    """Compile the calls in a few batches, which is much quicker than one by one."""
    groups = {}
    for call in dict.fromkeys(calls):
        limits = tolerance(call.op.overloadpacket.__name__, call.eager(tensors).dtype)
        groups.setdefault(limits, []).append(call)
    assert groups
    for limits, group in groups.items():
        torch.compiler.reset()
        function, args = together(group, tensors)
        try:
            assert_agrees(function, tuple(args), **dict(limits))
        except AssertionError as error:
            if position := re.match(r"output (\d+)", str(error)):
                error.add_note(str(group[int(position[1])]))
            raise


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_op_agrees_with_eager(device, dtype):
    tensors = Tensors(device)
    check(one_call_of_each(dtype, tensors), tensors)


def test_those_calls_leave_out_no_op(device):
    tensors = Tensors(device)
    called = {call.op for dtype in (torch.float32, torch.int32) for call in one_call_of_each(dtype, tensors)}
    assert called == set(ELEMENTWISE)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 40))])
def test_operands_of_mixed_dtypes_and_kinds_are_promoted(device, seed):
    rng, tensors = random.Random(seed), Tensors(device)
    several = [op for op in ELEMENTWISE if len(op._schema.arguments) > 1 and "backward" not in str(op)]
    common = [aten.add.Tensor, aten.mul.Tensor, aten.div.Tensor, aten.div.Tensor_mode, aten.lt.Tensor] * 10
    numbers = [*NUMBERS, True, 300, 2**40 + 1, math.inf]
    calls = [draw(op, rng.choice(ALL_DTYPES), device, rng, numbers, mixed=True) for op in several + common]
    check([call for call in calls if is_fused(call, tensors)], tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_a_symbolic_size_is_a_scalar(device, dtype):
    def fn(x, counted):
        n = counted.size(0)
        scaled = x * n, x + n, n - x, x / n, x // n, x % n, x * (n / 7)
        return *scaled, x < n, x.clamp(max=n), torch.full_like(x, n), x.masked_fill(x > 0, n)

    calls = [(values(dtype, dividing=True).to(device), torch.empty(n, device=device)) for n in (3, 257)]
    assert_agrees(fn, calls, exact=True, dynamic=True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int64], ids=str)
def test_integers_divide_and_shift_by_constants(device, dtype):
    def fn(x):
        divided = [(x // n, x % n, x.fmod(n), x.div(n, rounding_mode="trunc")) for n in (1, 8, 7, -8, -3)]
        return divided, [(x << n, x >> n) for n in (0, 3, 7, 8, 63, 64, -1)], x**5, 2**x

    assert_agrees(fn, (values(dtype).to(device),), exact=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_small_powers_are_exact(device, dtype):
    def fn(x):
        return [aten.pow.Tensor_Scalar(x, n) for n in (0, 1, 2, *(3, -1, -2) * (dtype != torch.float16))]

    assert_agrees(fn, (values(dtype).to(device),), exact=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_ldexp_of_an_integer_is_exact(device, dtype):
    x, exponent = values(dtype).to(device), values(torch.int16, 1).to(device)
    assert_agrees(lambda x, n: (x.ldexp(n.int()), x.ldexp(n.long() * 2)), (x, exponent), exact=True)


ROUGH = {
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "mish": F.mish,
    "softplus": F.softplus,
    "gelu": F.gelu,
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "silu gradient": lambda x: aten.silu_backward(torch.ones_like(x), x),
    "mish gradient": lambda x: aten.mish_backward(torch.ones_like(x), x),
    "gelu gradient": lambda x: aten.gelu_backward(torch.ones_like(x), x),
    "tanh gelu gradient": lambda x: aten.gelu_backward(torch.ones_like(x), x, approximate="tanh"),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_cheap_16_bit_formulas_are_within_an_ulp_on_every_input(device, dtype):
    x = torch.arange(-(2**15), 2**15, device=device).to(torch.int16).view(dtype)
    with watching() as built:
        results = torch.compile(lambda x: [f(x) for f in ROUGH.values()], backend="fxfuse", options=STRICT)(x)
    assert built.kernels and not built.eager_calls
    limits = torch.finfo(dtype)
    for (name, function), got in zip(ROUGH.items(), results):
        exact, eager = function(x.double()), function(x)
        ulp = exact.abs().clamp(min=limits.tiny).log2().floor().exp2() * limits.eps
        # Where float32 cancels or overflows in eager's own formula, it is enough to come as close.
        floor = {"gelu": 2e-7, "tanh gelu": 2e-7, "gelu gradient": 1e-7, "tanh gelu gradient": 2e-6}.get(
            name, 0
        )
        wrong = ~(((got - exact).abs() <= ulp + floor) | got.isclose(eager, limits.eps, 0, equal_nan=True))
        wrong &= ~got.isclose(exact.to(dtype), 0, 0, equal_nan=True)
        assert not wrong.any(), f"{name} of {x[wrong][:5]} is {got[wrong][:5]}, not {exact[wrong][:5]}"
        assert (got[eager.isfinite()] != eager[eager.isfinite()]).float().mean() < 0.01, name


def test_fast_numerics_stay_close_in_float32(device):
    def fn(x):
        return [f(x) for f in ROUGH.values()], x.exp(), x.abs().log(), x.abs().sqrt(), 1 / x

    x = torch.linspace(-30, 30, 4096, device=device)
    assert_agrees(fn, (x,), options={"numerics": "fast"}, rtol=1e-5, atol=1e-5)


def test_integer_division_by_zero_raises_where_eager_does():
    pytest.importorskip("triton")
    compiled = torch.compile(lambda a, b: a // b + a % b, backend="fxfuse", options=STRICT)
    with watching() as built:
        assert compiled(torch.full((5,), 7), torch.full((5,), 2)).tolist() == [4] * 5
    assert built.kernels and not built.eager_calls
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(torch.full((5,), 7), torch.tensor([2, 2, 0, 2, 2]))


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_op_builds_for_a_gpu(dtype):
    pytest.importorskip("triton")
    tensors = Tensors("cpu")
    function, args = together(list(one_call_of_each(dtype, tensors)), tensors)
    report = fxfuse.explain(function, args, options={"fusion_threshold": 1})
    assert report.kernels and all(kernel.registers > 0 for kernel in report.kernels)
