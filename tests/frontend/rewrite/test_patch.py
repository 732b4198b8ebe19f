import contextlib

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import fxfuse
from fxfuse import Float, rule
from fxfuse.errors import RuleWarning
from tests.frontend.rewrite.support import fired, leaf, rewritten, special
from tests.frontend.rewrite.test_match import relu_twice


def write_between(x):
    y = x.relu()
    x.add_(1)
    return y.relu()


def write_through_view(x):
    y = x.relu()
    y[0].sub_(5)
    return y.relu()


def overwrite_the_operand(x):
    x = x + 1
    y = x.relu()
    x.neg_()
    return y.relu(), x


def inner_write_is_used_again(x):
    y = (x + 1).relu_()
    return y.relu(), y


def out_argument(x):
    y = x.relu()
    torch.neg(x, out=y)
    return y.relu()


def write_to_a_viewed_tensor(x):
    y = x + 1
    view = y[1:]
    return y.relu_().relu(), view


def transposed_in_place(x):
    y = x.relu().relu()
    return y.t_()


def across_no_grad(x):
    y = x.relu()
    with torch.no_grad():
        return y.relu()


@torch.library.custom_op("fxfuse_tests::bump_embedding", mutates_args=["x"])
def bump(y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    x.add_(1)
    return y.clone()


bump.register_fake(lambda y, x: torch.empty_like(y))


def custom_write(x):
    y = x.relu()
    return bump(x[0].sin(), x), y.relu()


def running_statistics(x):
    mean = x[0]
    y = mean.relu()
    torch.nn.functional.batch_norm(x + 3, mean, x[1].abs(), training=True)
    return y.relu()


@pytest.mark.parametrize(
    "fn",
    [
        write_between,
        write_through_view,
        overwrite_the_operand,
        inner_write_is_used_again,
        out_argument,
        write_to_a_viewed_tensor,
        transposed_in_place,
        across_no_grad,
        custom_write,
        running_statistics,
        lambda x: x.relu_().relu(),
    ],
)
def test_no_match_spans_a_write_that_can_be_seen_or_a_change_of_mode(fn):
    assert "relu_twice" not in fired(fn, torch.randn(3, 4), rules=[relu_twice])


def test_an_in_place_op_that_keeps_a_narrower_dtype_is_not_its_out_of_place_form():
    @rule(lambda x, y: (x + y).double(), numerics="exact")
    def commute(x, y):
        return (y + x).to(torch.float64).clone()

    fn = lambda x, y: (x * 3).add_(y).double()
    assert fired(fn, torch.randn(50).half(), torch.randn(50), rules=[commute]) == []


def test_values_with_other_users_survive():
    def fn(x):
        y = x.relu()
        return y.relu(), y

    assert fired(fn, torch.randn(5), rules=[relu_twice]) == ["relu_twice"]


def written_later(x):
    y = x * 1
    y.add_(2)
    return x + y


def source_written_later(x):
    y = x * 1
    x.add_(2)
    return x + y


def view_is_returned(x):
    return (x * 1).t()


def both_are_returned(x):
    y = x.sin()
    return y, y * 1, y - 0


@pytest.mark.parametrize(
    "fn", [lambda x: x * 1, written_later, source_written_later, view_is_returned, both_are_returned]
)
@pytest.mark.parametrize(
    "layout", [lambda x: x, lambda x: x.t(), lambda x: x[1:, ::2], lambda x: x[:1].expand(3, 4)]
)
def test_a_result_that_was_fresh_gains_no_alias_and_keeps_its_strides(fn, layout):
    if fn is source_written_later and layout(torch.empty(3, 4)).stride(0) == 0:
        fn = written_later  # eager refuses to write to an expanded tensor
    assert "neutral_operand" in fired(lambda x: fn(layout(x)), torch.randn(3, 4))


def test_a_copy_that_nothing_can_see_is_not_made():
    assert "clone" not in rewritten(lambda x: (x * 1).sin(), leaf(3)).code


def test_a_view_that_is_returned_loses_no_alias():
    @rule(lambda x: x.t(), numerics="exact")
    def materialise(x):
        return x.clone().t()

    assert fired(lambda x: x.t(), leaf(3, 4), rules=[materialise]) == []
    assert fired(lambda x: x.t().sin(), leaf(3, 4), rules=[materialise])[0] == "materialise"


def test_a_view_of_an_argument_stays_another_object():
    x = torch.randn(3, 4)
    assert fired(lambda x: x.t().t(), x) == ["permute_chain"]
    assert torch.compile(lambda x: x.t().t(), backend="fxfuse")(x) is not x


def test_as_strided_still_sees_the_storage_that_it_saw():
    fn = lambda x: (x[1:] * 1).as_strided((2, 2), (1, 2), 0) + 1
    assert fired(fn, torch.randn(3, 4)) == ["neutral_operand"]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_replacement_with_other_strides_is_given_the_old_ones(dynamic):
    @rule(lambda x: x.exp(), numerics="exact")
    def by_rows(x):
        return x.contiguous().exp()

    x = leaf(2, 3, 4, 5).detach().to(memory_format=torch.channels_last).requires_grad_()
    assert fired(torch.exp, x, rules=[by_rows], dynamic=dynamic, aot=True, exact=False) == ["by_rows"]


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: x.sin().double(),
        lambda x: x.sin()[:1],
        lambda x: x.sin().detach(),
        lambda x: x.sin_(),
        lambda x: x.sin() * OUTSIDER,
    ],
)
def test_a_replacement_that_does_not_fit_leaves_no_trace(wrong):
    fusion_illegal_reason = rule(lambda x: x.sin(), numerics="exact")(wrong)
    result = rewritten(lambda x: (x + 1).sin(), leaf(3), rules=[fusion_illegal_reason])
    assert result.fired == [] and len(result.graphs[0].graph.nodes) == 4


OUTSIDER = torch.ones(3)


def test_a_replacement_that_raises_is_skipped_with_one_warning():
    @rule(lambda x: x.sin(), numerics="exact")
    def broken(x):
        return x.cos().no_such_method()

    x = torch.randn(3)
    with pytest.warns(RuleWarning, match="'broken' was skipped.*no_such_method") as caught:
        got = torch.compile(lambda x: x.sin().sin(), backend="fxfuse", options={"rules": [broken]})(x)
    assert len(caught) == 1 and torch.allclose(got, x.sin().sin())


def test_a_result_that_the_new_backward_saves_may_still_be_overwritten():
    @rule(lambda x: x.clamp(min=0), numerics="exact")
    def to_relu(x):
        return x.relu()

    assert fired(lambda x: x.clamp(min=0).add_(1), leaf(9), rules=[to_relu]) == ["to_relu"]


def test_an_operand_that_is_overwritten_later_is_not_saved_for_the_backward():
    @rule(lambda x: x + x, numerics="relaxed")
    def via_abs(x):
        return x.abs() * x.sign() * 2

    def fn(x):
        y = x * 3
        return y + y, y.add_(1)

    assert fired(fn, leaf(9), rules=[via_abs], numerics="fast") == []


def test_gradients_are_added_in_the_order_of_eager():
    def fn(x):
        y = x * 1
        return x * 0.3, y * 0.7, x * 1.1, y * 1.7

    assert fired(fn, leaf(500, dtype=torch.bfloat16)) == ["neutral_operand"]


def test_a_no_grad_region_passes_on_no_gradient():
    def fn(x):
        with torch.no_grad():
            y, z = x * 1, x**2
        return x * y * z

    assert fired(fn, leaf(4), aot=True) == ["square"]


def test_inference_mode():
    with torch.inference_mode():
        assert fired(lambda x: (x + 1).pow_(2), torch.randn(4), aot=True) == ["square"]


@pytest.mark.parametrize("inside", [False, True])
def test_an_exact_rule_keeps_out_where_autocast_changes_a_dtype(inside):
    @rule(lambda x: x.prod().float(), numerics="exact")
    def last_product(x):
        return x.cumprod(0)[-1].float()

    def fn(x):
        with torch.autocast("cpu", enabled=True) if inside else contextlib.nullcontext():
            return x.prod().float(), x**2  # autocast runs prod in float32

    with torch.autocast("cpu", enabled=not inside):
        names = fired(fn, torch.rand(20).bfloat16() + 0.5, rules=[last_product])
    assert "last_product" not in names and "square" in names


def test_a_sum_is_not_reordered_into_a_narrower_dtype():
    @rule(lambda a, b, c: a + b + c, numerics="reorder")
    def regroup(a: Float, b: Float, c: Float):
        fxfuse.require(b.shape == c.shape != a.shape)
        return a + (b + c)

    fn, a = lambda a, b, c: a + b + c, torch.randn(3, 9)
    assert fired(fn, a, torch.randn(9), torch.randn(9), rules=[regroup], exact=False) == ["regroup"]
    assert fired(fn, a, torch.randn(9).half(), torch.randn(9).half(), rules=[regroup]) == []


def test_a_replacement_computes_with_dynamic_sizes():
    @rule(lambda x: x.mean(-1), numerics="reorder")
    def by_sum(x: Float):
        return x.reshape(x.numel() // x.shape[-1], -1).sum(1).view(x.shape[:-1]) / x.shape[-1]

    calls = [(leaf(5, 2, 7),), (leaf(3, 6, 4),)]
    result = rewritten(
        lambda x: x.mean(2), leaf(2, 3, 4), rules=[by_sum], dynamic=True, calls=calls, exact=False, aot=True
    )
    assert result.fired == ["by_sum"] and len(result.graphs) == 1


def test_reading_a_dynamic_shape_is_no_obstacle():
    def fn(x):
        y = x.relu()
        return y.new_ones(y.size()) + y.relu()

    assert fired(fn, leaf(3, 4), rules=[relu_twice], dynamic=True) == ["relu_twice"]


def test_a_guard_on_a_dynamic_size_is_checked_on_every_call():
    @rule(lambda x: x.flip(0), numerics="exact")
    def flip_pair(x):
        fxfuse.require(x.shape[0] == 2)
        return x.roll(1, 0)

    result = rewritten(lambda x: x.flip(0), leaf(2), rules=[flip_pair], dynamic=True, calls=[(leaf(3),)])
    assert result.fired == ["flip_pair"] and len(result.graphs) == 2


def test_sizes_that_depend_on_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert fired(lambda x: x[x > 0] ** 2 + 1, torch.randn(9), aot=True) == ["square"]


def test_rules_reach_into_a_checkpoint_and_leave_other_subgraphs_alone():
    def fn(x):
        y = checkpoint(lambda t: t.sin() ** 2, x, use_reentrant=False)
        return torch.cond(y.sum() > 0, lambda t: t**2, lambda t: t.cos(), (y,))

    assert fired(fn, leaf(5), aot=True, verify=True) == ["square"]


def test_function_transforms_and_subclasses_are_left_alone():
    assert (
        fired(lambda x: torch.vmap(torch.func.grad(lambda t: (t**2).sum()))(x) * 1, torch.randn(2, 3)) == []
    )
    pair = TwoTensor(torch.randn(3), torch.randn(3))
    assert "did not fire" in str(fxfuse.why("square", lambda x: x**2, (pair,)))


def test_random_ops_keep_their_place_in_the_stream():
    @rule(lambda x: torch.rand_like(x) * 2, numerics="exact")
    def doubled(x):
        return 2 * torch.rand_like(x)

    def fn(x):
        first, second = torch.rand_like(x), torch.rand_like(x)
        return first * 2, second

    assert fired(fn, torch.randn(4), rules=[doubled]) == []


def test_new_nodes_name_the_line_that_they_replace():
    def fn(x):
        return x.sin() ** 3  # the cube

    graph = rewritten(fn, special().detach()).graphs[0].graph
    products = [node for node in graph.nodes if node.target == "mul"]
    assert len(products) == 2 and all("# the cube" in node.stack_trace for node in products)
