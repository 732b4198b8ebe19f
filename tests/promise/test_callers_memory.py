"""Memory that the caller can see holds what it would in eager."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fxfuse.frontend.capture.writes import order_foreach_writes
from tests.support.agree import assert_agrees
from tests.support.scenarios import PATHS, assert_plays_alike, like_eager, random, with_gradients

# Views of written arguments


@like_eager
def test_views_of_a_written_argument_are_never_overwritten(compile, device):
    def fn(a, b, c, d):
        a[:, 1:3] = 7
        b.mul_(2)
        c.add_(1)
        d[0] += 1
        reinterpreted = a.view(torch.uint8) ^ 1, b.view(torch.float64).neg(), c.as_strided((4,), (1,)) * 3
        return reinterpreted, torch.view_as_complex(d).neg()

    args = (
        torch.arange(8, dtype=torch.int32, device=device).view(2, 4),
        *(random(device, 4, 2) for _ in "bcd"),
    )
    return compile(fn)(*args), args


@like_eager
def test_views_of_a_copy_or_of_an_equal_value_are_never_overwritten(compile, device):
    def fn(x):
        y, z = x @ x, x @ x
        return z.view(torch.uint8) ^ 1, (x @ y).clone().view(torch.int16) + 1, y + 1

    return compile(fn)(random(device, 4, 4).mul(4).round())


PARTS = {
    "start": lambda base: base[:4],
    "middle": lambda base: base[2:6],
    "columns": lambda base: base[:4, :5],
    "steps": lambda base: base[1::2],
}
AROUND_A_WRITE = {
    "offset": lambda x: x.mul_(2).as_strided((3, 3), (5, 1), 1) + 1,
    "inside": lambda x: x.mul_(2).as_strided((3, 3), (5, 1)) + 1,
    "past the end": lambda x: x.mul_(2).as_strided((30,), (1,)) + 1,
    "copy": lambda x: torch.as_strided_copy(x.mul_(2), (3, 3), (5, 1), storage_offset=13) + 1,
    "write through": lambda x: x.as_strided((3, 3), (5, 1), 13).mul_(2) + 1,
    "scatter": lambda x: x.mul_(2).select_scatter(x[0] + 1, 0, 1),
    "written scatter": lambda x: x.select_scatter(x[0] + 1, 0, 1).mul_(2).as_strided((2, 2), (1, 2), 13) + 1,
    "made with gaps": lambda x: x.new_empty_strided((4, 3), (8, 2)).copy_(x[:, :3]).mul_(2),
}


@pytest.mark.parametrize("case", AROUND_A_WRITE)
def test_a_write_keeps_a_tensors_gaps_and_its_place_in_the_storage(case, device):
    def scenario(compile, device):
        fn, seen = compile(AROUND_A_WRITE[case], dynamic=False), []
        for part in PARTS.values():
            result = fn(part(base := random(device, 8, 6)))
            seen.append((result, result.stride(), base))
        return seen

    assert_plays_alike(scenario, device, backend="fxfuse", options=PATHS["plain"])


@like_eager
def test_a_strided_view_inside_a_written_argument_compiles_at_any_offset(compile, device):
    fn, bases = compile(AROUND_A_WRITE["inside"]), [random(device, 8, 6) for _ in range(2)]
    return fn(bases[0][:4]), fn(bases[1][2:6]), bases


VIEWS_OF_A_WRITE = {
    "expanded": lambda x: x.mul_(2).expand(2, *x.shape),
    "last row": lambda x: x.mul_(2)[x.size(0) - 1],
    "half": lambda x: x.mul_(2).narrow(1, 1, x.size(1) // 2),
}


@pytest.mark.parametrize("first", PARTS)
@pytest.mark.parametrize("case", VIEWS_OF_A_WRITE)
def test_a_dynamic_view_of_a_written_argument_starts_where_that_does(case, first, device):
    def scenario(compile, device):
        fn, seen = compile(VIEWS_OF_A_WRITE[case], dynamic=True), []
        for part in PARTS[first], *PARTS.values():
            result = fn(part(base := random(device, 8, 6)))
            seen.append((result, result.storage_offset(), base))
        return seen

    assert_plays_alike(scenario, device, backend="fxfuse", options=PATHS["plain"])


@pytest.mark.parametrize("view", [torch.t, lambda x: x[1::2], lambda x: x[1:].t()])
@pytest.mark.parametrize("with_base", [False, True])
def test_a_returned_view_may_also_be_returned_detached(view, with_base, device):
    fn = lambda x: (*[base := x * 2 + 1][:with_base], part := view(base), part.detach())
    assert_agrees(fn, (random(device, 6, 6).requires_grad_(),))


# Arguments that share memory but no storage

WRAPPERS = torch.from_numpy, torch.from_dlpack, lambda array: torch.frombuffer(array, dtype=torch.float32)


def on_the_cpu(scenario):
    @pytest.mark.parametrize("path", PATHS)
    def test(path, interpreter):
        assert assert_plays_alike(scenario, "cpu", backend="fxfuse", options=PATHS[path]).plans

    return test


@on_the_cpu
def test_arguments_see_writes_through_another_storage(compile, device):
    def fn(x, y):
        before = y.clone()
        x.mul_(2)
        return before + 1, y + 1

    compiled, array = compile(fn), np.arange(16, dtype="float32")
    places = [(wrap, start) for wrap in WRAPPERS for start in (0, 8, 3, 4, 0)]
    return [
        compiled(wrap(array[:4]), wrap(array[start : start + 4])) for wrap, start in places
    ], array.tolist()


@on_the_cpu
def test_only_a_later_and_longer_call_may_overlap(compile, device):
    compiled, array = (
        compile(lambda a, b: a.mul_(2).add_(1) + b, dynamic=True),
        np.arange(64, dtype="float32"),
    )
    parts = [(array[: 2 * n : 2], array[16 : 16 + n]) for n in (6, 8, 12, 7)]
    return [compiled(*map(torch.from_numpy, each)) for each in parts], array.tolist()


@on_the_cpu
def test_writes_that_raise_no_version_are_seen_through_another_storage(compile, device):
    def statistics(x, mean, variance, other):
        return F.batch_norm(x, mean, variance, training=True) + other

    def through_data(x, mean, variance, other):
        mean.data.add_(variance)
        return x * other

    seen = []
    for fn in map(compile, (statistics, through_data)):
        x, mean, variance = random(device, 4, 3), random(device, 3), torch.ones(3)
        seen += [fn(x, mean, variance, other) for other in (torch.ones(3), torch.from_numpy(mean.numpy()))]
    return seen


@on_the_cpu
def test_parameters_buffers_constants_and_arrays_may_share_an_arguments_memory(compile, device):
    model, constant = torch.nn.BatchNorm1d(3).requires_grad_(False), torch.ones(3)
    array, fixed = np.ones(3, "float32"), torch.compiler.assume_constant_result(lambda: constant)
    compiled = compile(
        lambda x: x.mul_(2) + model.weight + model.running_var + fixed() + torch.from_numpy(array)
    )
    shared = array, *(each.numpy() for each in (torch.ones(3), model.weight, model.running_var, constant))
    return [compiled(torch.from_numpy(each)) for each in shared]


@like_eager
def test_arguments_see_writes_through_dlpack(compile, device):
    compiled, x = compile(lambda a, b: a.mul_(2).add_(1) + b), random(device, 8)
    return compiled(x, random(device, 8)), compiled(x, torch.from_dlpack(x)), x


# In-place `_foreach`


@like_eager
def test_each_position_of_a_foreach_sees_the_writes_before_it(compile, device):
    def fn(a, b, c, d, e):
        torch._foreach_mul_([a, b], [b, a])
        torch._foreach_add_([c, c], 1)
        torch._foreach_copy_([d[0], d[1], d[2]], [d[2], d[0], d[1]])
        torch._foreach_mul_([e[0, 0], e[1]], e[0, 0])
        f, g = a + 1, b + 1
        torch._foreach_addcmul_([f, g[1:]], [g, f[1:]], [g, a[1:]], [0.5, 2])
        torch._foreach_lerp_([f[:3], f[1:]], [a[:3], b[:3]], 0.25)
        torch._foreach_neg_([c[:2], c[1:]])
        return f, g

    if device != "cpu":
        pytest.skip("eager's positions race on CUDA")
    args = *(random(device, 4) for _ in "abc"), random(device, 3, 4), random(device, 2, 4)
    return compile(fn)(*args), args


def adds_each_to_the_other(x):
    a, b = x * 2, x + 1
    torch._foreach_add_([a, b], [b, a])
    return a * b


def adds_twice_to_a_view_with_no_gradient(x):
    view = (base := torch.ones_like(x) * 2).reshape_as(x)
    torch._foreach_add_([view, view], [base.clone(), x])
    return base * 3 + view


@pytest.mark.parametrize("fn", [adds_each_to_the_other, adds_twice_to_a_view_with_no_gradient])
def test_a_foreach_whose_positions_overlap_has_eagers_gradient(fn, interpreter):
    def scenario(compile, device):
        return with_gradients(compile(fn)(x := random(device, 3, grad=True)), x)

    assert_plays_alike(scenario, "cpu", backend="fxfuse", options=PATHS["kernels"])


def test_separate_parts_of_a_flat_buffer_stay_in_one_foreach():
    graphs = []

    def backend(gm, inputs):
        order_foreach_writes(gm)
        graphs.append(gm)
        return gm

    torch.compile(lambda x: torch._foreach_add_([x[:4], x[4:]], 1), backend=backend)(torch.ones(8))
    assert [node.target for node in graphs[0].graph.nodes].count(torch._foreach_add_) == 1


@like_eager
def test_a_written_argument_whose_dynamic_size_was_fixed_while_tracing(compile, device):
    x, y = random(device, 3), random(device, 5)
    return compile(lambda x, y: y * x.mul_(2).unbind()[1], dynamic=True)(x, y), x
