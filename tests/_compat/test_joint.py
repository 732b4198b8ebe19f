import torch
from torch import fx
from torch._functorch import config, partitioners

from fxfuse._compat import aot, joint
from tests._compat.support import expect_parameters, no_effect, not_needed, targets

aten = torch.ops.aten


def halves(function, saved_ops):
    graphs = {}
    choose = lambda graph, forward, *_: [n for n in forward if n.op == "placeholder" or n.target in saved_ops]

    def compile_graph(module, kind, static):
        graphs[kind] = targets(module.graph)
        return lambda args: module(*args)

    backend = lambda gm, inputs: aot.trace(gm, inputs, None, lambda both: both.split(choose), compile_graph)
    torch.compile(function, backend=backend)(torch.ones(2, requires_grad=True))
    return graphs


def test_the_partitioner_saves_what_it_is_told_to_and_merges_no_nodes():
    expect_parameters(partitioners, "choose_saved_values_set", "joint_graph", "node_info", "memory_budget")
    function = lambda x: x.exp() + x.exp()
    saving, recomputing = halves(function, [aten.exp.default]), halves(function, [])
    recomputed = [each["backward"].count(aten.exp.default) for each in (saving, recomputing)]
    assert config.cse, not_needed("cse=False")
    assert saving["forward"].count(aten.exp.default) == 2, no_effect("cse=False")
    assert recomputed == [0, 2], no_effect("the patch of choose_saved_values_set")


def test_torchs_order_drops_a_draw_that_comes_before_any_use_of_a_gradient(monkeypatch):
    expect_parameters(partitioners, "reordering_to_mimic_autograd_engine", "gm")
    graph = fx.Graph()
    tangent = graph.placeholder("tangents_1")
    graph.call_function(aten.rand.default, ([2],)).meta[joint._IN_BACKWARD] = True
    graph.output(graph.call_function(aten.neg.default, (tangent,)))
    backward, reorder = fx.GraphModule({}, graph), partitioners.reordering_to_mimic_autograd_engine
    assert aten.rand.default not in targets(reorder(backward).graph), not_needed("`_reordered`")
    assert aten.rand.default in targets(joint._reordered(reorder, backward).graph)

    calls = []
    monkeypatch.setattr(joint, "_reordered", lambda _, backward: calls.append(backward) or backward)
    halves(lambda x: x.sin(), [])
    assert len(calls) == 1, no_effect("the patch of reordering_to_mimic_autograd_engine")
