import pytest
import torch
from torch import fx
from torch._functorch import config
from torch._guards import TracingContext, tracing
from torch.fx.experimental.proxy_tensor import make_fx

from fxfuse._compat import aot
from fxfuse._compat.custom_ops import called_op
from fxfuse._compat.joint import draws_inside
from fxfuse._compat.patching import configured
from fxfuse.frontend.capture.dispatch import AS_IN_EAGER
from tests._compat.support import expect_parameters, fake_tensors, no_effect, not_needed, targets, unpatched

aten = torch.ops.aten


def test_an_override_replaces_torchs_python_form_of_an_op():
    def traced():
        with fake_tensors(torch.ones(4)) as (x,):
            return targets(make_fx(lambda x: aten.hardshrink.default(x))(x).graph)

    usual = traced()  # which also fills the op's cache
    assert usual != [aten.hardshrink.default], not_needed("the override of hardshrink")
    with aot.overriding({aten.hardshrink.default: None}):
        assert traced() == [aten.hardshrink.default], no_effect("`overriding` with None")
        with aot.overriding({aten.hardshrink.default: torch.neg}):
            assert traced() == [aten.neg.default], no_effect("`overriding` with a function")
        assert traced() == [aten.hardshrink.default]
    assert traced() == usual


def test_the_ops_that_are_left_to_cpp_have_a_python_form():
    names = [op for op, form in AS_IN_EAGER.items() if form is None and "upsample" not in op.name()]
    for op in [*names, aten.upsample_nearest2d.default, aten.upsample_bilinear2d.vec]:
        assert set(aot._KEYS) & set(op.py_kernels), not_needed(f"the override of {op}")


def test_some_ops_lose_their_gradient_on_meta_tensors():
    assert aot.lost_on_meta(), not_needed("`lost_on_meta`")


def unused_call(target, subgraph=None):
    graph = fx.Graph()
    x = graph.placeholder("x")
    graph.call_function(target, (x, *[graph.get_attr("body")] * 2, (x,)) if subgraph else (x,))
    graph.output(x)
    return fx.GraphModule({"body": subgraph} if subgraph else {}, graph).graph


@torch.library.custom_op("fxfuse_patches::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def test_fx_keeps_an_unused_call_only_if_told_to():
    expect_parameters(fx.Node, "is_impure", "self")
    drawing = make_fx(torch.rand_like)(torch.ones(1))
    is_noted = lambda node: called_op(node) == "fxfuse_patches::note"
    cases = {
        "the patch for draws in a subgraph": (draws_inside, torch.ops.higher_order.cond, drawing),
        "the patch for unused custom ops": (is_noted, torch.ops.fxfuse_patches.note.default),
    }
    for patch, (is_kept, *call) in cases.items():
        assert unused_call(*call).eliminate_dead_code(), not_needed(patch)
        with aot.never_dead(is_kept):
            assert not unused_call(*call).eliminate_dead_code(), no_effect(patch)


def test_fx_asks_inductors_setting_whether_an_unused_draw_is_dead():
    with tracing(TracingContext(None)):
        assert unused_call(aten.rand_like.default).eliminate_dead_code(), not_needed("fallback_random")
        with configured(torch._inductor.config, fallback_random=True):
            assert not unused_call(aten.rand_like.default).eliminate_dead_code(), no_effect("fallback_random")


def test_a_gradient_is_not_copied_to_strides_that_overlap(monkeypatch):
    def is_eagers():
        torch.compiler.reset()
        windows, x = lambda x: (x * 2).unfold(0, 2, 1), torch.ones(3, requires_grad=True)
        compiled, tangent = torch.compile(windows, backend="fxfuse"), torch.arange(4.0).view(2, 2)
        return torch.equal(*(torch.autograd.grad(each(x), x, tangent)[0] for each in (windows, compiled)))

    assert is_eagers(), no_effect("guess_tangent_strides_as_outputs=False")
    if config.guess_tangent_strides_as_outputs:  # torch 2.11 doesn't guess
        monkeypatch.setattr(aot, "_tangents_fit_outputs", lambda gm: True)
        assert not is_eagers(), not_needed("guess_tangent_strides_as_outputs=False")


@pytest.fixture(scope="module")
def traced_under_autocast():
    """The graphs compiled by the end of the forward, and the result."""
    graphs = {}

    def compile_graph(module, kind, static):
        graphs[kind] = module
        return lambda args: module(*args)

    def backend(gm, inputs):
        split = lambda joint: joint.split(lambda graph, forward, *_: [*filter(is_saved, forward)])
        return aot.trace(gm, inputs, None, split, compile_graph)

    def in_float32(x):
        with torch.autocast("cpu", enabled=False):
            return (x.sin() @ x).sum()

    is_saved = lambda node: node.op == "placeholder" or node.target is aten.sin.default
    with torch.autocast("cpu"):
        return graphs, torch.compile(in_float32, backend=backend)(torch.ones(2, 2, requires_grad=True))


def test_the_backward_is_compiled_with_its_forward(traced_under_autocast):
    assert not config.force_non_lazy_backward_lowering, not_needed("force_non_lazy_backward_lowering")
    assert "backward" in traced_under_autocast[0], no_effect("force_non_lazy_backward_lowering")


def test_the_backward_is_traced_without_the_callers_autocast(traced_under_autocast):
    assert config.backward_pass_autocast == "same_as_forward", not_needed("backward_pass_autocast")
    backward = traced_under_autocast[0]["backward"].graph
    assert aten._to_copy.default not in targets(backward), no_effect("backward_pass_autocast")


def test_the_backward_may_run_twice(traced_under_autocast):
    try:
        traced_under_autocast[1].backward(retain_graph=True)
    except RuntimeError as error:
        pytest.fail(f"{no_effect('the emptied list of donated buffers')} ({error})")


def test_a_part_of_a_written_argument_is_made_again(monkeypatch):
    def is_a_view():
        first_half, x = lambda x: x.mul_(2).chunk(2)[0], torch.ones(4, requires_grad=True) * 1
        return torch.compile(first_half, backend="fxfuse")(x).data_ptr() == x.data_ptr()

    assert is_a_view(), no_effect("`_remaking_written_views`")
    with unpatched(monkeypatch, "_functionalize_is_multi_output_view"):
        assert not is_a_view(), not_needed("`_remaking_written_views`")


def test_a_view_and_its_detached_twin_are_alike(monkeypatch):
    def are_alike():
        twins = lambda x: ((view := (x * 2).t()), view.detach())
        return torch.equal(*torch.compile(twins, backend="fxfuse")(torch.randn(4, 4, requires_grad=True)))

    assert are_alike(), no_effect("`_detaching_outputs`")
    with unpatched(monkeypatch, "OutputAliasInfo"):
        assert not are_alike(), not_needed("`_detaching_outputs`")
