import pytest
import torch

import fxfuse
from tests.frontend.rewrite.support import meta


@pytest.mark.parametrize(
    ("ops", "found"),
    [
        (["mul", "add", "relu", "mul"], [(0, "mul_add"), (1, "add_relu_mul")]),
        (["add", "relu", "add", "mul", "add"], [(0, "add_relu"), (2, "add_mul"), (3, "mul_add")]),
        (["tanh", "scale", "sigmoid", "mul"], [(0, "tanh_scale"), (2, "sigmoid_mul")]),
        (["tanh", "mul"], []),
        ([], []),
    ],
)
def test_analyze_sequence(ops, found):
    assert fxfuse.analyze_sequence(ops) == found


def test_should_fuse():
    assert fxfuse.should_fuse(["add", "relu"]) and not fxfuse.should_fuse(["add"])
    assert fxfuse.should_fuse(["add"], {"fusion_threshold": 1})
    assert not fxfuse.should_fuse(["add", "relu"], {"fuse": False})
    with pytest.raises(TypeError, match="list of op names"):
        fxfuse.should_fuse("add")


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("add_relu", lambda x, y: (x + y).relu()),
        ("mul_add", lambda x, y: x * y + y),
        ("add_mul", lambda x, y: (x + y) * y),
        ("sigmoid_mul", lambda x, y: x.sigmoid() * y),
        ("tanh_scale", lambda x, y: x.tanh() * 3),
        ("add_relu_mul", lambda x, y: torch.relu(x + y) * x),
    ],
)
def test_a_chain_names_its_kernel(name, fn):
    assert [kernel.name for kernel in fxfuse.explain(fn, (meta(64, 64), meta(64, 64))).kernels] == [name]
