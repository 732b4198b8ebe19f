"""The rules of the `freeze` option. test_builtin.py holds each to `check_rule`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuse
from benchmarks.models import TINY_MODELS
from tests.support.agree import assert_same, observe, watching

FROZEN = {"freeze": True, "on_error": "raise"}
R = torch.randn


def trained(model):
    for norm in (each for each in model.modules() if hasattr(each, "running_var")):
        for x in (norm.running_mean, norm.running_var, *norm.parameters()):
            x.detach().uniform_(0.5, 2)
    return model.eval()


def frozen_plan(model, x, **tolerance):
    """The eager calls of each call, as compiled for `x`'s device. The results must be eager's."""
    with torch.no_grad(), watching() as built:
        compiled = torch.compile(copy.deepcopy(model), backend="fxfuse", fullgraph=True, options=FROZEN)
        assert_same(observe(compiled, [x]), observe(model, [x]), **tolerance)
    return [step.origin.op for step in built.plans[0].program.commands if getattr(step, "reason", None)]


def rewrites(model, x, **keywords):
    return fxfuse.explain(model, (x,), options=FROZEN, **keywords).rewrites


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (nn.Conv1d(4, 6, 3, padding="same", bias=False), nn.BatchNorm1d(6, affine=False), (2, 4, 7)),
        (nn.Conv2d(4, 6, 3, stride=2, groups=2), nn.BatchNorm2d(6), (2, 4, 7, 7)),
        (nn.ConvTranspose2d(4, 4, 3, 2, 1, output_padding=1, dilation=2), nn.BatchNorm2d(4), (2, 4, 5, 5)),
        (nn.Linear(4, 6), nn.BatchNorm1d(6), (3, 4)),
    ],
)
def test_a_batch_norm_is_folded(layer, norm, shape, device):
    model, x = trained(copy.deepcopy(nn.Sequential(layer, norm))).to(device), R(shape, device=device)
    assert frozen_plan(model, x)[0] in ("convolution", "addmm")
    (name,) = rewrites(model, x)
    assert name.startswith("batch_norm_into")


def test_a_norm_of_flattened_tokens_is_folded():
    linear, norm = trained(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)))
    fn = lambda x: norm((y := linear(x)).flatten(0, 1)).reshape_as(y)
    assert rewrites(fn, R(2, 3, 4)) == ["batch_norm_into_linear"]
    assert frozen_plan(fn, R(2, 3, 4)) == ["addmm"]
    assert rewrites(fn, R(2, 3, 6, 4)) == []


def test_inductors_own_setting_for_freezing_changes_nothing():
    model = trained(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)))
    with torch._inductor.config.patch(freezing=True):
        assert rewrites(model, R(3, 4)) == ["batch_norm_into_linear"]
        assert frozen_plan(model, R(3, 4)) == ["addmm"]


def test_a_batch_norm_stays_where_folding_would_be_wrong_or_done_on_each_call():
    along_rows = trained(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6)))
    assert rewrites(along_rows, R(2, 6, 4)) == []
    assert rewrites(along_rows, R(2, 4), backward=True) == []
    assert rewrites(along_rows.train(), R(2, 4)) == []
    grouped = trained(nn.Sequential(nn.ConvTranspose1d(4, 6, 2, groups=2), nn.BatchNorm1d(6)))
    assert rewrites(grouped, R(2, 4, 7)) == []
    unbatched = trained(nn.Sequential(nn.Conv1d(4, 6, 2), nn.BatchNorm1d(6)))
    assert rewrites(unbatched, R(4, 7)) == []


def test_only_linears_with_frozen_weights_are_merged():
    layers = nn.ModuleList([nn.Linear(8, 4), nn.Linear(8, 6, bias=False), nn.Linear(8, 8)])
    fn = lambda x: [*(layer(x) for layer in layers), F.linear(x, x), F.linear(x, layers[0].weight * x[0])]
    assert rewrites(fn, R(3, 8)) == ["sibling_linears"] * 2
    assert frozen_plan(fn, R(3, 8)).count("addmm") == 1
    assert 'only under options={"freeze": True}' in repr(fxfuse.why("sibling_linears", fn, (R(3, 8),)))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "rule", "count"),
    [("resnet", "batch_norm_into_conv", 13), ("bert", "sibling_linears", 2), ("llama", "sibling_linears", 3)],
)
def test_real_models(name, rule, count, device):
    model, (x,) = TINY_MODELS[name].make(device)
    frozen_plan(trained(model), x, scaled=1e-4)
    with_it, without = (fxfuse.explain(model, (x,), options=options) for options in (FROZEN, None))
    assert with_it.rewrites.count(rule) == count
    assert with_it.bytes_moved < without.bytes_moved and with_it.launches <= without.launches
