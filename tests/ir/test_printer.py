"""The IR as text."""

import torch
from expecttest import assert_expected_inline

from fxfuse.ir.buffers import packed
from fxfuse.ir.expr import reduce
from fxfuse.ir.index import axis
from fxfuse.ir.launches import Dim, Launch, Tiled
from fxfuse.ir.steps import Kernel, Store
from tests.support.agree import assert_agrees


def view(name, *sizes):
    return packed(name, sizes, torch.float32, torch.device("cpu")).view()


def kernel_of(out, index, value):
    return Kernel((Store(out.buffer, out.address(index), value, frozenset()),))


def test_a_graph_prints_its_buffers_kernels_and_calls(interpreter):
    def fn(x, rows, weight):
        return (x.mul_(0.1)[rows].softmax(1) @ weight.t()).t().half()

    args = torch.randn(6, 32), torch.tensor([4, 0, 1]), torch.randn(8, 32)
    (plan,) = assert_agrees(fn, args, eager={"mm"}).plans
    assert_expected_inline(
        str(plan.program.graph),
        """\
graph inference:
    input arg0_1: float32[6, 32]
    input arg1_1: int64[3]
    input arg2_1: float32[8, 32]
    mul: float32[6, 32] overwrites arg0_1
    kernel(i0 < 192):
        mul[i0] = arg0_1[i0] * 0.1
    mul_1: float32[3, 32]
    kernel(i0 < 3, i1 < 32):
        %0 = arg1_1[i0]
        %1 = where(%0 < 0, %0 + 6, %0)
        %2 = assert(inside(%1, 6), 'index out of range')
        %3 = after(mul[32*within(%1, 6 if %2) + i1], %2)
        %4 = exp(%3 - max(%3 over i1))
        mul_1[32*i0 + i1] = %4 * reciprocal(sum(%4 over i1))
    # a matmul: cuBLAS is the right tool
    mm: float32[3, 8] = aten.mm.default(mul_1, arg2_1.as_strided([32, 8], [1, 32], 0))
    to_copy: float16[8, 3] strides [1, 8]
    kernel(i0 < 24):
        to_copy[i0] = float16(mm[i0])
    return [to_copy]""",
    )


def test_a_launch_prints_its_tiles():
    row, column = axis(64), axis(100)
    kernel = kernel_of(view("total", 64), [row], reduce("sum", view("x", 64, 100)[row, column], [column]))
    tiled = Tiled(kernel, (Dim((row,), 4), Dim((column,), 128, "persistent")))
    assert_expected_inline(
        str(Launch((tiled,))),
        """\
launch():
    x: float32[64, 100]
    total: float32[64]
    kernel(i0 < 64: grid, block 4; i1 < 100: persistent, block 128):
        total[i0] = sum(x[100*i0 + i1] over i1)""",
    )


def test_parentheses_show_the_order_of_rounding():
    index = [axis(4)]
    a, b, c = (view(name, 4)[index] for name in "abc")
    texts = [
        str(x).replace("[i0]", "") for x in (a + b + c, a + (b + c), (a - b) * c, a / (b * c), a * b < c)
    ]
    assert texts == ["a + b + c", "a + (b + c)", "(a - b) * c", "a / (b * c)", "a * b < c"]
    assert str((a < 1) & (b < 2)) == "(a[i0] < 1.0) & (b[i0] < 2.0)"


def test_buffers_of_one_name_are_told_apart():
    index = [axis(4)]
    assert str(view("part", 4)[index] + view("part", 4)[index]) == "part[i0] + part.2[i0]"


def test_long_chains_print_whole_in_short_lines():
    index = [axis(4)]
    doubled = chained = view("x", 4)[index]
    for _ in range(2000):
        doubled, chained = doubled * doubled, chained - 1
    text = str(kernel_of(view("y", 4), index, doubled + chained))
    assert text.count("*") == text.count("-") == 2000 and max(map(len, text.splitlines())) < 100
