"""The loop IR of kernels that are written by hand, with no back end."""

import textwrap

import pytest
import torch

from fxfuse.backends.loops.nest import Accumulator, AwaitLoads, Evaluate
from fxfuse.backends.loops.plan import plan_loops
from fxfuse.fusion.forms import with_loop_over
from fxfuse.ir.buffers import packed
from fxfuse.ir.expr import apply, reduce
from fxfuse.ir.index import axis
from fxfuse.ir.launches import Dim, Tiled
from fxfuse.ir.steps import Kernel, Store

ROW, COL = axis(4), axis(100)
ROWS, COLS = Dim((ROW,), 1), Dim((COL,), 32, "looped")
X, Y, OUT, SUM = (
    packed(name, (4, 100), torch.float32, torch.device("cpu")) for name in ("x", "y", "out", "sum")
)
SCALE = packed("scale", (4, 1), torch.float32, torch.device("cpu"))
x, y, scale = (buffer.view()[ROW, COL] for buffer in (X, Y, SCALE))


def store(buffer, value):
    return Store(buffer, buffer.view().address((ROW, COL)), value, frozenset())


def plan(*stores, overwriting=(), ragged=(), crowded=False):
    kernel = with_loop_over(Kernel(stores), frozenset([COL]))
    return plan_loops(Tiled(kernel, (ROWS, COLS)), overwriting, ragged, crowded)


def total(value):
    return reduce("sum", value, [COL])


def softmax(value):
    numerator = apply("exp", value - reduce("max", value, [COL]))
    return numerator / total(numerator)


def kinds(nest):
    return [[accumulator.reduction.attr[0] for accumulator in each.accumulators] for each in nest.passes]


def test_a_reduction_that_waits_for_another_takes_one_more_pass():
    nest = plan(store(OUT, x / total(x * total(x) + reduce("min", x, [COL]))))
    assert kinds(nest) == [["sum", "min"], ["sum"], []] and nest.bytes_moved == 4 * X.nbytes


def test_softmax_and_variance_find_their_centres_on_the_way():
    distance = x - reduce("mean", x, [COL])
    assert kinds(plan(store(OUT, softmax(x)))) == [["sumexp"], []]
    assert kinds(plan(store(OUT, distance / total(distance * distance)))) == [["m2"], []]


def test_what_does_not_change_along_the_row_is_hoisted_once():
    factor = apply("sqrt", scale)
    nest = plan(store(OUT, x * factor * apply("rsqrt", total(x * factor))))
    assert [[value.op for value in each.hoisted] for each in nest.passes] == [["sqrt"], ["rsqrt"]]
    assert nest.bytes_moved == 3 * X.nbytes + SCALE.nbytes


@pytest.mark.parametrize(
    ("value", "read_back", "moved"), [(x + y, [SUM], 5), (x + 1, [], 4)], ids=["two", "one"]
)
def test_a_stored_value_is_read_back_if_that_saves_a_load(value, read_back, moved):
    nest = plan(store(SUM, value), store(OUT, value / total(value)))
    assert [each.buffer for each in nest.passes[1].read_back] == read_back
    assert nest.bytes_moved == moved * X.nbytes


@pytest.mark.parametrize("buffer", [X.next_version("x1"), SUM], ids=["an update", "reused memory"])
def test_a_store_in_place_waits_for_the_last_pass_and_every_load(buffer):
    in_place, other = store(buffer, x + 1), store(OUT, x / total(x))
    first, last = plan(in_place, other, overwriting={SUM}).passes
    assert [type(statement) for statement in first.body] == [Evaluate, Accumulator]
    assert last.body == (Evaluate(x), other, Evaluate(x + 1), AwaitLoads((in_place,)), in_place)


@pytest.mark.parametrize(("crowded", "early"), [(False, [x, y]), (True, [x])])
def test_a_crowded_tile_loads_early_only_what_it_reduces(crowded, early):
    result = store(OUT, x / total(x) * y)
    nest = plan_loops(Tiled(Kernel((result,)), (ROWS, Dim((COL,), 128, "persistent"))), (), (), crowded)
    assert not nest.passes and nest.rest == (*map(Evaluate, early), result)


@pytest.mark.parametrize("ragged", [(), (ROWS,), (COLS,)], ids=["even", "ragged rows", "ragged columns"])
def test_lanes_are_masked_only_along_a_ragged_reduced_dimension(ragged):
    nest = plan(store(SCALE, total(x)), ragged=ragged)
    assert any(value.op == "counted" for value in nest.exprs) == (COLS in ragged)


def test_a_plan_prints_each_value_where_it_is_computed():
    nest = plan(store(OUT, softmax(x) * scale), ragged=[COLS])
    expected = """\
        sumexp_0_top = -3.4028235e+38
        sumexp_0 = 0.0
        for i1 in blocks of 32:
            %0 = x[100*i0 + i1]
            %1 = where(counted(True), %0, -inf)
            sumexp_0_ratio = rough_exp(neg(abs(%1 - sumexp_0_top)))
            sumexp_0 = where(sumexp_0_top < %1, sumexp_0 * sumexp_0_ratio + 1.0, sumexp_0 + sumexp_0_ratio)
            sumexp_0_top = maximum(sumexp_0_top, %1)
        sumexp_0_max = max_of_lanes(sumexp_0_top)
        sumexp_0 = sum_of_lanes(sumexp_0 * exp(sumexp_0_top - sumexp_0_max))
        sumexp_0_max = where(sumexp_0 != 0.0, sumexp_0_max, -inf)
        %2 = sumexp_0 * exp(maximum(sumexp_0_max, -3.4028235e+38) - sumexp_0_max)
        %3 = scale[i0]
        for i1 in blocks of 32:
            %0 = x[100*i0 + i1]
            out[100*i0 + i1] = exp(%0 - sumexp_0_max) / %2 * %3
    """
    assert str(nest) == textwrap.dedent(expected).rstrip()
