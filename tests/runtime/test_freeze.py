"""The `freeze` option: what is computed once, and when it is computed again."""

import copy
import gc
import logging
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import fxfuse
from fxfuse._compat import onednn
from fxfuse.runtime.graph_cache import GraphCacheEntry
from tests.support.agree import assert_same, observe, watching

READ = GraphCacheEntry.read
FROZEN = {"freeze": True, "on_error": "raise"}
packs = pytest.mark.skipif(not onednn.packs(torch.float32), reason="this CPU's library packs no weights")
packs_half = pytest.mark.skipif(not onednn.packs(torch.bfloat16), reason="this CPU's library lacks bfloat16")


class Normed(nn.Module):
    def __init__(self, body=lambda self, x: F.linear(x, self.weight / self.weight.norm() + self.shift)):
        super().__init__()
        self.weight, self.body = nn.Parameter(torch.randn(6, 6)), body
        self.register_buffer("shift", torch.randn(6))

    def forward(self, x):
        return self.body(self, x)


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture
def computed(caplog):
    """How often constants have been computed so far."""
    with caplog.at_level(logging.INFO, "fxfuse.runtime.frozen"):
        yield lambda: sum("constants from" in message for message in caplog.messages)


def frozen(model, dynamic=None, **options):
    return torch.compile(model, backend="fxfuse", fullgraph=True, dynamic=dynamic, options=FROZEN | options)


CHANGES = {
    "a write": lambda model: model.weight.add_(1),
    "a write to a view of a buffer": lambda model: model.shift[2:].mul_(3),
    "a state dict": lambda model: model.load_state_dict(Normed().state_dict()),
    "a new parameter": lambda model: setattr(model, "weight", nn.Parameter(model.weight * -2 + 1)),
    "new data": lambda model: setattr(model.weight, "data", model.weight * -2 + 1),
    "a compiled write": lambda model: torch.compile(lambda w: w.add_(1).mul_(2), backend="fxfuse")(
        model.weight
    ),
    "a declared write": lambda model: torch.autograd.graph.increment_version(
        (model.weight.data.add_(1), model.weight)[1]
    ),
}


def test_constants_are_computed_once_and_again_after_each_change(computed, device):
    model, x = Normed().to(device), torch.randn(3, 6, device=device)
    compiled = frozen(model)
    for count, (name, change) in enumerate(CHANGES.items(), 1):
        for _ in range(2):
            assert_close(compiled(x), model(x))
        assert computed() == count
        change(model)
        assert_close(compiled(x), model(x), msg=name)
    assert [call.op for call in fxfuse.explain(model, (x,), options=FROZEN).steps] == ["aten.mm.default"]


def test_layers_that_share_a_graph_keep_their_own_constants_while_they_live(computed):
    layers, x = [Normed(), Normed()], torch.randn(3, 6)
    compiled = frozen(lambda layer, x: layer(x))
    with watching() as built:
        for layer in layers * 2:
            assert_close(compiled(layer, x), layer(x))
    assert computed() == 2 and len(built.plans) == 2  # one for the constants
    memory = weakref.ref(layer.weight.untyped_storage())
    del layer, layers[1]
    gc.collect()
    assert memory() is None
    for _ in range(3):  # which may be given the addresses of the last
        assert_close(compiled(layer := Normed(), x), layer(x))


def counts_calls(self, x):
    self.shift.add_(1)
    return x * self.shift.exp() * self.weight.sum(0)


BODIES = {
    "a returned constant": lambda self, x: (w := self.weight.exp().sin(), w[0], x @ w),
    "a constant that is written to": lambda self, x: self.weight.exp().sum(0).add_(x[0]),
    "a buffer that the graph writes to": counts_calls,
    "a draw": lambda self, x: x @ F.dropout(self.weight.exp() * 2),
    "one of several results": lambda self, x: (x * (found := self.weight.max(0)).values, found.indices),
}


@pytest.mark.parametrize("name", BODIES)
def test_each_call_gets_what_eager_gives_it(name, computed):
    model, own = Normed(BODIES[name]), Normed(BODIES[name])
    own.load_state_dict(model.state_dict())
    compiled = frozen(own, dynamic=True)
    for rows in (3, 4):
        x = torch.randn(rows, 6)
        got, want = (observe(lambda x, each=each: each(x), [x]) for each in (compiled, model))
        assert_same(got, want)
        for result in got["output"]:
            result.zero_()
    assert computed() == 1


def test_training_is_left_alone(computed):
    model, x = Normed(), torch.randn(3, 6)
    with torch.enable_grad():
        assert_same(observe(frozen(copy.deepcopy(model)), [x]), observe(model, [x]))
    assert computed() == 0


def test_a_weight_that_a_kernel_converts_as_it_reads_is_not_stored_wide():
    model = Normed(lambda self, x: (x * (self.packed.float() * self.scale.exp())).sum(1))
    model.register_buffer("packed", torch.zeros(1024, 1024, dtype=torch.int8))
    model.register_buffer("scale", torch.zeros(1024))
    (kernel,) = fxfuse.explain(model, (torch.empty(1024),), options=FROZEN).kernels
    assert "exp" not in kernel.ops and kernel.bytes_moved < 2 * model.packed.numel()


@packs_half
def test_a_packed_matmul_serves_any_number_of_rows_and_a_warm_start(computed, monkeypatch):
    dtype = torch.bfloat16
    monkeypatch.setattr(GraphCacheEntry, "read", READ)
    model = nn.Sequential(nn.Linear(256, 512), nn.Tanh(), Normed(lambda self, x: x @ self.weight)).to(dtype)
    model[2].weight = nn.Parameter(torch.randn(512, 256, dtype=dtype) / 256)
    for cold in (True, False):
        torch.compiler.reset()
        compiled = frozen(model, dynamic=True)
        with watching() as built:
            for rows in (20, 3):
                x = torch.randn(256, rows, dtype=dtype).t()
                assert_close(compiled(x), model(x), rtol=0, atol=torch.finfo(dtype).eps * 4)
        assert built.eager_calls.keys() & {"mm", "addmm", "linear_pointwise"} == (
            {"linear_pointwise"} if cold else set()
        )
    assert computed() == 2


@pytest.mark.parametrize(
    ("layout", "dtype"),
    [
        pytest.param(torch.channels_last, torch.float32, marks=packs),
        pytest.param(torch.contiguous_format, torch.bfloat16, marks=packs_half),
    ],
)
def test_a_packed_convolution_gives_eagers_strides(layout, dtype, computed):
    convolutions = nn.Conv2d(32, 64, 3, padding=(1, 2), groups=2), nn.Conv2d(64, 32, (3, 5), 2, dilation=2)
    model = nn.Sequential(convolutions[0], nn.ReLU(), convolutions[1]).to(dtype, memory_format=layout)
    x = torch.randn(2, 32, 20, 20).to(dtype, memory_format=layout)
    with watching() as built:
        got = observe(frozen(model, dynamic=True), [x])
    assert_same(got, observe(model, [x]), scaled=2 * torch.finfo(dtype).eps)
    assert "convolution_pointwise" in built.eager_calls and "convolution" not in built.eager_calls
    assert computed() == 1


@pytest.mark.parametrize(
    ("layer", "shape", "layout"),
    [
        (lambda: nn.Linear(3072, 64), (64, 3072), torch.contiguous_format),
        (lambda: nn.Conv2d(512, 32, 3), (1, 512, 7, 7), torch.contiguous_format),
        (lambda: nn.Conv2d(256, 64, 3), (1, 256, 7, 7), torch.channels_last),
        (lambda: nn.Conv2d(512, 32, 3), (1, 512, 7, 7), torch.channels_last),
    ],
)
def test_long_float32_sums_have_at_most_twice_eagers_error(layer, shape, layout):
    model, x = layer().to(memory_format=layout), torch.randn(shape).to(memory_format=layout)
    exact = copy.deepcopy(model).double()(x.double())
    assert (frozen(model)(x) - exact).norm() <= 2 * (model(x) - exact).norm()


@pytest.mark.parametrize(
    "options", [{"fuse": False}, {"verify": True}, {"interpret": True}, {"cudagraphs": True}], ids=str
)
def test_it_goes_with_autocast_and_other_options(options, computed, device):
    model, x = Normed().to(device), torch.randn(3, 6, device=device)
    fn = lambda x: model(x.sin() * 2).relu() + 1
    compiled = frozen(fn, **options)
    for change in (None, None, None, CHANGES["a write"], None):
        if change:
            change(model)
        with torch.autocast(device, torch.bfloat16):
            assert_close(compiled(x), fn(x))
    assert computed() == 2
