import ctypes
import math
import operator
import threading
from fractions import Fraction

import pytest
import torch

from fxfuse.backends.triton.interpreter.launch import launcher, poisoned_empty, recording
from fxfuse.backends.triton.launch.table import TensorTable
from fxfuse.errors import KernelCheckError
from tests.backends.triton.sources import kernel, scale

pytest.importorskip("triton")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

TYPES = {
    torch.bool: "i1", torch.uint8: "u8", torch.int8: "i8", torch.int16: "i16", torch.int32: "i32",
    torch.int64: "i64", torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32",
    torch.float64: "fp64",
}  # fmt: skip
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 1e-40, -1e-45, 3.4e38, 65520.0, math.inf, -math.inf, math.nan]


def evaluate(expression, *operands, dtype=None, helpers=""):
    """`expression` of a, b and c, in one masked program."""
    n = len(operands[0])
    out = poisoned_empty((n,), (1,), dtype or operands[0].dtype)
    signature = " ".join(f"{name}_ptr:*{TYPES[x.dtype]}" for name, x in zip("oabc", (out, *operands)))
    loads = "".join(f"{name} = tl.load({name}_ptr + i, i < {n})\n" for name, _ in zip("abc", operands))
    body = f"i = tl.arange(0, {1 << n.bit_length()})\n{loads}tl.store(o_ptr + i, {expression}, i < {n})"
    launcher(kernel(signature, body, helpers))(1, out, *(x.contiguous() for x in operands))
    return out


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() & ~actual.isnan(), expected.signbit() & ~expected.isnan())


def floats(dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.cat([torch.tensor(EDGES), torch.randn(499, generator=generator) * 3]).to(dtype)


def test_float32_rounds_to_the_nearest_even_bfloat16():
    high = torch.arange(-(2**15), 2**15, dtype=torch.int32)[:, None] << 16
    x = (high | torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], dtype=torch.int32)).flatten()
    x = x.view(torch.float32)
    assert_same_bits(evaluate("a.to(tl.bfloat16)", x, dtype=torch.bfloat16), x.bfloat16())


def test_literals_lose_what_the_compiler_loses():
    one = torch.ones(1).bfloat16()
    assert evaluate("a * 1e-8", one) == 0 and evaluate("a * tl.cast(1e-8, tl.bfloat16)", one) == one * 1e-8
    assert not evaluate("a * -0.0", one).signbit()


def test_wide_types_round_to_bfloat16_once():
    x = torch.tensor(
        [1 + 2**-8 + 2**-40, 1 + 2**-8, 1 + 3 * 2**-8 - 2**-40, 1e300, -1e-300], dtype=torch.float64
    )
    expected = torch.tensor([1 + 2**-7, 1, 1 + 2**-7, math.inf, -0.0]).bfloat16()
    assert_same_bits(evaluate("a.to(tl.bfloat16)", x, dtype=torch.bfloat16), expected)
    n = torch.tensor([2**62 + 2**54 + 1, -257, 259])
    assert evaluate("a.to(tl.bfloat16)", n, dtype=torch.bfloat16).tolist() == [2**62 + 2**55, -256, 260]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_native_float_arithmetic_gives_eagers_bits(dtype):
    a, b = torch.cartesian_prod(floats(dtype)[:60], floats(dtype, 1)[:60]).unbind(1)
    for symbol, op in {"+": operator.add, "-": operator.sub, "*": operator.mul}.items():
        assert_same_bits(evaluate(f"a {symbol} b", a, b), op(a, b))
    for symbol, op in {"<": torch.lt, ">=": torch.ge, "==": torch.eq, "!=": torch.ne}.items():
        assert torch.equal(evaluate(f"a {symbol} b", a, b, dtype=torch.bool), op(a, b))
    expression = "tl.where(a > b, tl.abs(a) * 0.75, tl.full([1], 2.5, a.dtype))"
    assert_same_bits(evaluate(expression, a, b), torch.where(a > b, a.abs() * 0.75, 2.5))


@pytest.mark.parametrize("source", TYPES)
def test_casts_agree_with_eager(source):
    x = floats(source) if source.is_floating_point else torch.arange(-300, 300).to(source)
    for dtype in TYPES:
        assert_same_bits(evaluate("a.to(o_ptr.dtype.element_ty)", x, dtype=dtype), x.to(dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_fma_rounds_once(dtype):
    a, b = floats(dtype)[13:] / 7, floats(dtype, 1)[13:] / 7
    c = -(a * b)
    exact = [float(Fraction(x) * Fraction(y) + Fraction(z)) for x, y, z in torch.stack([a, b, c], 1).tolist()]
    assert any(exact)
    assert_same_bits(evaluate("tl.fma(a, b, c)", a, b, c), torch.tensor(exact, dtype=dtype))


def test_float32_fma_is_not_rounded_through_float64():
    fmaf = ctypes.CFUNCTYPE(*[ctypes.c_float] * 4)(("fmaf", ctypes.CDLL(None)))
    edges = torch.tensor([*EDGES, 1 + 2**-12, 2.0**-80, -(2.0**-80)])
    rows = torch.cartesian_prod(edges, edges, edges)
    a, b, c = rows.unbind(1)
    expected = torch.tensor([fmaf(*row) for row in rows.tolist()])
    assert ((a.double() * b + c).float() != expected)[expected.isfinite()].any()
    assert_same_bits(evaluate("tl.fma(a, b, c)", a, b, c), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice_is_cpu_eager(dtype):
    a, b = floats(dtype), floats(dtype, 1).flip(0)
    unary = "exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh"
    for name in f"{unary} erf erfc erfinv lgamma sqrt rsqrt trunc floor ceil".split():
        assert_same_bits(evaluate(f"libdevice.{name}(a)", a), getattr(torch, name)(a))
    for name in ["atan2", "pow", "fmod", "hypot", "nextafter", "copysign"]:
        expected = getattr(torch, name)(a, b)
        assert_same_bits(evaluate(f"libdevice.{name}(a, b)", a, b), expected)
    for name in ["isnan", "isinf", "signbit"]:
        assert torch.equal(
            evaluate(f"libdevice.{name}(a) != 0", a, dtype=torch.bool), getattr(torch, name)(a)
        )
    assert_same_bits(evaluate("libdevice.nearbyint(a)", a), a.round())
    assert_same_bits(evaluate("libdevice.ldexp(a, 3)", a), a * 8)


def test_libdevice_has_the_gpus_types():
    a = floats(torch.float32)
    assert_same_bits(evaluate("libdevice.fast_dividef(libdevice.fast_expf(a), a)", a), a.exp() / a)
    with pytest.raises(KeyError, match="float16"):
        evaluate("libdevice.exp(a)", a.half())


def test_maximum_treats_nan_and_zeros_as_the_gpu_does():
    a, b = torch.tensor([math.nan, 1, -0.0, 0.0]), torch.tensor([2, math.nan, 0.0, -0.0])
    assert_same_bits(evaluate("tl.maximum(a, b)", a, b), torch.tensor([2, 1, 0.0, 0.0]))
    propagated = evaluate("tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)", a, b)
    assert_same_bits(propagated, torch.tensor([math.nan, math.nan, -0.0, -0.0]))


def test_integer_division_truncates_and_never_traps():
    a = torch.tensor([7, -7, 7, -7, 5, -(2**31)], dtype=torch.int32)
    b = torch.tensor([2, 2, -2, -2, 0, -1], dtype=torch.int32)
    assert evaluate("a // b", a, b)[:4].tolist() == [3, -3, -3, 3]
    assert evaluate("a % b", a, b)[:4].tolist() == [1, -1, 1, -1]


def test_unsigned_operators():
    a, b = torch.tensor([[200, 3, 255], [7, 130, 128]], dtype=torch.uint8)
    for expression in ["a // b", "a % b", "a >> 1", "a < b", "a + b", "~a"]:
        expected = eval(expression)
        assert torch.equal(evaluate(expression, a, b, dtype=expected.dtype), expected)
    assert torch.equal(evaluate("tl.maximum(a, b)", a, b), torch.maximum(a, b))
    x = torch.tensor([-1, 2**30], dtype=torch.int32)
    assert evaluate("tl.umulhi(a.to(tl.uint32), 16)", x).tolist() == [15, 4]
    assert evaluate("tl.umulhi(a.to(tl.uint64), 16)", x.long()).tolist() == [15, 0]


def test_philox_gives_the_published_vector():
    zero = torch.zeros(1, dtype=torch.int32)
    words = [evaluate(f"tl.philox(0, a, a, a, a)[{k}]", zero, dtype=torch.int64).item() for k in range(4)]
    assert words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Random123's philox4x32-10 of zeros
    offsets = torch.arange(4000, dtype=torch.int32)
    assert abs(evaluate("tl.rand(7, a)", offsets, dtype=torch.float32).mean() - 0.5) < 0.02
    assert abs(evaluate("tl.randn(7, a)", offsets, dtype=torch.float32).std() - 1) < 0.05


def test_reductions_helpers_and_loops():
    helpers = """
        @triton.jit
        def both(low, high, other_low, other_high):
            return tl.minimum(low, other_low), tl.maximum(high, other_high)
    """
    body = """
        row = tl.program_id(0) * 4 + tl.arange(0, 4)[:, None]
        total = tl.zeros([4, 8], tl.float32)
        for start in range(0, n, 8):
            column = tl.max_contiguous(tl.multiple_of(start.to(tl.int64), 8) + tl.arange(0, 8), 8)[None, :]
            total += tl.load(x + row * n + column, column < n, other=0, eviction_policy="evict_last")
        low, high = tl.reduce((total, total), 1, both, keep_dims=True)
        tl.debug_barrier()
        steps = 0
        while steps * steps < n and not n < 0:
            steps += 1
        if steps == 5:
            tl.store(out + row * 4, total.sum(1)[:, None], cache_modifier=".cs")
        tl.store(out + row * 4 + 1, high - low)
        tl.store(out + row * 4 + 2, tl.argmax(total, 1, keep_dims=True))
        tl.store(out + row * 4 + 3, tl.max(total) + tl.min(total, -1, keep_dims=True))
    """
    x, out = torch.randn(8, 21), poisoned_empty((8, 4), (4, 1), torch.float32)
    launcher(kernel("x:*fp32 out:*fp32 n:i32", body, helpers))(2, x, out, 21)
    total = torch.nn.functional.pad(x, (0, 3)).view(8, 3, 8).sum(1)
    top = total.view(2, 32).amax(1).repeat_interleave(4)
    expected = [x.sum(1), total.amax(1) - total.amin(1), total.argmax(1), top + total.amin(1)]
    torch.testing.assert_close(out, torch.stack(expected, 1))


def test_a_name_that_a_loop_defines_ends_with_it():
    body = "for step in range(0, 2):\n    last = step\ntl.store(out, last)"
    with pytest.raises(NameError, match="last"):
        launcher(kernel("out:*i32", body))(1, torch.zeros(1, dtype=torch.int32))


def test_scalars_have_their_declared_types():
    body = "tl.store(out, d)\ntl.store(out + 1, f)\ntl.store(out + 2, n * n)\ntl.store(out + 3, m * m + flag)"
    launch = launcher(kernel("out:*fp64 d:fp64 f:fp32 n:i32 m:i64 flag:i1", body))
    out = torch.zeros(4, dtype=torch.float64)
    launch(1, out, 0.1, 0.1, 2**16, 2**16, True)
    assert out.tolist() == [0.1, torch.tensor(0.1).item(), 0, 2**32 + 1]
    with pytest.raises(KernelCheckError, match=r"probe: n = 2147483648 does not fit"):
        launch(1, out, 0.1, 0.1, 2**31, 0, True)


def test_device_assert_raises_index_error():
    launch = launcher(kernel("n:i32", "i = tl.arange(0, 8)\ntl.device_assert(i < 4, 'too far', mask=i < n)"))
    launch(1, 4)
    with pytest.raises(IndexError, match="too far"):
        launch(1, 5)


def test_an_access_must_stay_in_its_own_tensor():
    x, out = torch.zeros(2, 64)
    launcher(scale())(1, x, out, 64, 2.0)
    with pytest.raises(
        KernelCheckError, match=r"scale: load out of bounds: bytes 0:260 of the 256 in x\n.*tl.load"
    ):
        launcher(scale())(1, x, out, 65, 2.0)  # the next element is one of `out`
    with pytest.raises(KernelCheckError, match="store out of bounds"):
        launcher(kernel("x:*i1", "tl.store(x - 1, True)"))(1, torch.zeros(4, dtype=torch.bool)[1:])


def test_promises_are_checked():
    x = torch.zeros(64)
    with pytest.raises(KernelCheckError, match="scale: x was promised to be a multiple of 16"):
        launcher(scale())(1, x[1:], x, 8, 2.0)
    for body in ["tl.multiple_of(n, 8)", "tl.assume(n > 4)"]:
        with pytest.raises(KernelCheckError, match="false"):
            launcher(kernel("n:i32", body))(1, 4)


@pytest.mark.parametrize(
    ("read", "write", "races"),
    [("p", "p", False), ("7", "p", False), ("p + 1", "p", True), ("p", "p + 1", True), ("7", "0", True)],
)
def test_races_between_programs_are_found_through_aliases(read, write, races):
    launch = launcher(
        kernel("x:*fp32 y:*i32", f"p = tl.program_id(0)\ntl.store(y + {write}, tl.load(x + {read}))")
    )
    x = torch.zeros(8)
    if races:
        with pytest.raises(KernelCheckError, match="probe: race: programs 0 and 1"):
            launch(4, x, x)
    else:
        launch(4, x, x)


def test_masked_lanes_and_fresh_buffers_hold_poison():
    out = torch.zeros(4)
    body = "i = tl.arange(0, 4)\ntl.store(out + i, tl.load(x + i, i < 2))"
    launcher(kernel("x:*bf16 out:*fp32", body))(1, torch.ones(2).bfloat16(), out)
    assert out.isnan().tolist() == [False, False, True, True]
    for dtype in [*TYPES, torch.complex64]:
        fresh = poisoned_empty((2, 3), (1, 2), dtype)
        assert fresh.stride() == (1, 2)
        assert (fresh.isnan() if dtype.is_floating_point or dtype.is_complex else fresh != 0).all()
    assert poisoned_empty((0, 3), (3, 1), torch.float32).shape == (0, 3)


def test_tables_reach_their_tensors_and_nothing_else():
    body = """
        entry = table + 2 * tl.program_id(0)
        x = tl.multiple_of(tl.load(entry).to(tl.pointer_type(tl.float32)), 16)
        i = tl.arange(0, 8)
        tl.store(x + i, tl.load(x + i, i < tl.load(entry + 1)) + 1, i < tl.load(entry + 1))
    """
    launch, a, b = launcher(kernel("table:*i64:16", body)), torch.zeros(3), torch.ones(5)
    launch(2, TensorTable([a, 3, b, 5]))
    assert a.tolist() == [1] * 3 and b.tolist() == [2] * 5
    for entries in ([a, 4], [b.data_ptr(), 5], [0, 1], [-16, 1]):
        with pytest.raises(KernelCheckError, match="out of bounds"):
            launch(1, TensorTable(entries))


def test_recording_counts_distinct_bytes_for_each_statement_on_any_thread():
    body = """
        column = tl.arange(0, 16)[None, :]
        i = (tl.program_id(0) * 2 + tl.arange(0, 2))[:, None] * 16 + column
        tl.store(out + i, tl.load(x + i) + tl.load(bias + column) + tl.load(x + i))
    """
    source = kernel("x:*fp32 bias:*fp16 out:*fp32", body)
    args = 3, torch.ones(96), torch.ones(16).half(), torch.empty(96)
    with recording() as launches:
        thread = threading.Thread(target=launcher(source), args=args)
        thread.start()
        thread.join()
    launcher(source)(*args)
    assert [(r.source, r.grid, r.loaded_bytes, r.stored_bytes) for r in launches] == [(source, 3, 800, 384)]


def test_strides_past_two_to_the_31():
    x = poisoned_empty((4,), (2**30,), torch.int8)
    launcher(kernel("x:*i8", "i = tl.arange(0, 4)\ntl.store(x + i.to(tl.int64) * 2**30, i)"))(1, x)
    assert x.tolist() == [0, 1, 2, 3]
    with pytest.raises(KernelCheckError, match="out of bounds"):
        launcher(kernel("x:*i8", "i = tl.arange(0, 4)\ntl.store(x + i * 2**30, i)"))(1, x)
