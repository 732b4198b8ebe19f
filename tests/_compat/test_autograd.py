"""The patches of autograd_function.py and autograd_nodes.py. An unused output takes both."""

import pytest
import torch
from torch._functorch._aot_autograd import graph_capture_wrappers
from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper

from tests._compat.support import expect_parameters, no_effect, not_needed, unpatched


def gradient_through_an_unused_output():
    x, y = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    compiled = torch.compile(lambda x, y: (x**0, y * 2), backend="fxfuse", options={"on_error": "raise"})
    compiled(x, y)[1].sum().backward()
    return x.grad


@pytest.mark.parametrize(
    "owner, name, parameters",
    [
        (RuntimeWrapper, "post_compile", ["self", "compiled_fn"]),
        (graph_capture_wrappers, "setup_stacktrace_preservation_hooks", ["roots"]),
    ],
    ids=["function", "nodes"],
)
def test_an_unused_output_gives_no_gradient_only_with_the_patch(monkeypatch, owner, name, parameters):
    expect_parameters(owner, name, *parameters)
    assert gradient_through_an_unused_output() is None, no_effect(f"the patch of {name}, or its partner,")
    with unpatched(monkeypatch, name):
        assert gradient_through_an_unused_output() is not None, not_needed(f"the patch of {name}")
