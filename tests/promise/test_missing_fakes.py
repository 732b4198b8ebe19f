"""Ops whose gradient torch can't trace."""

import pytest
import torch
import torch.nn.functional as F

from tests.support.agree import STRICT, assert_agrees, assert_same, observe, watching
from tests.support.scenarios import random

library = torch.library.Library("fxfuse_unfaked", "DEF")
library.define("triple(Tensor x) -> Tensor")
library.define("triple_backward(Tensor grad) -> Tensor")
for key in "CPU", "CUDA", "Meta":
    library.impl("triple", lambda x: x * 3, key)
for key in "CPU", "CUDA":
    library.impl("triple_backward", lambda grad: grad * 3, key)
unfaked = torch.ops.fxfuse_unfaked
torch.library.register_autograd(
    "fxfuse_unfaked::triple", lambda ctx, grad: unfaked.triple_backward(grad), lib=library
)


def test_margin_losses_and_shrinkage_compile_once_for_all_sizes(device):
    def fn(x, target, labels):
        shrunk = F.softshrink(x) + F.hardshrink(x)
        return F.multi_margin_loss(shrunk, target) + F.multilabel_margin_loss(x, labels)

    def arguments(rows, classes):
        target, labels = (torch.randint(classes, size, device=device) for size in [(rows,), (rows, classes)])
        return random(device, rows, classes, grad=True), target, labels

    eager = ["multi_margin_loss", "multilabel_margin_loss_forward"]
    eager += ["multi_margin_loss_backward", "multilabel_margin_loss_backward"]
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_agrees(fn, [arguments(5, 7), arguments(6, 9)], dynamic=True, eager=eager)


def test_fractional_pooling_and_gamma_samples_compile_with_dynamic_sizes(device):
    def fn(x):
        pooled = F.fractional_max_pool2d(x, 2, (2, 2)), F.fractional_max_pool3d(x, 2, (2, 2, 2))
        return *pooled, torch._standard_gamma(x.exp() + 1)

    eager = [f"fractional_max_pool{rank}d{kind}" for rank in (2, 3) for kind in ("", "_backward")]
    eager += ["rand", "standard_gamma", "standard_gamma_grad"]
    assert_agrees(fn, (random(device, 3, 4, 5, 6, grad=True),), dynamic=True, eager=eager)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.filterwarnings("ignore:fxfuse runs a graph in eager")
def test_any_other_runs_its_graph_in_eager_even_under_fullgraph(dynamic, device):
    fn, x = lambda x: unfaked.triple(x.sin()) + 1, random(device, 5, grad=True)
    compiled = torch.compile(fn, backend="fxfuse", fullgraph=True, dynamic=dynamic)
    assert_same(observe(compiled, (x,)), observe(fn, (x,)))


def test_without_fullgraph_the_functions_that_it_calls_still_fuse(device):
    inner = lambda x: x.sin() * 2 + 1
    fn, x = lambda x: unfaked.triple(inner(x)), random(device, 5, grad=True)
    with watching() as built:
        compiled = torch.compile(fn, backend="fxfuse", options=STRICT | {"on_error": "eager"})
        assert_same(observe(compiled, (x,)), observe(fn, (x,)))
    assert built.kernels
