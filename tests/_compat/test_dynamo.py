import contextlib

import torch
from torch._dynamo import config, pgo

from fxfuse._compat.dynamo import PrivateCompile
from tests._compat.support import expect_parameters, no_effect, not_needed, unpatched


def compile_privately(sizes, **keywords):
    function = PrivateCompile(lambda x: x + 1, {"backend": "eager", **keywords})
    with contextlib.closing(function):
        for size in sizes:
            function.function(torch.ones(size))
    return function.graphs


def test_a_private_compile_has_its_own_history_of_sizes(monkeypatch):
    expect_parameters(pgo, "get_code_state")
    assert compile_privately([2, 3, 4]) == 2
    assert not pgo.get_code_state(), no_effect("the patch of get_code_state")
    with unpatched(monkeypatch, "get_code_state"):
        compile_privately([2])
        assert pgo.get_code_state(), not_needed("the patch of get_code_state")


def test_a_private_compile_has_its_own_recompile_limit():
    with config.patch(recompile_limit=1):
        assert compile_privately([2, 3], dynamic=False) == 2, no_effect("the setting of recompile_limit")
