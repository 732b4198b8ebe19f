import inspect
import pickle

import torch
from torch._functorch._aot_autograd import autograd_cache, graph_compile

from fxfuse._compat import aot
from fxfuse._compat.aot_cache import Deferred, caching
from tests._compat.support import expect_parameters, no_effect, not_needed


class InMemory(dict):
    def find(self, description):
        self.missed = description
        return pickle.loads(self[description]) if description in self else None

    def keep(self, entry):
        self[self.missed] = pickle.dumps(entry)


def make_program():
    return lambda args: [args[0].sin()]


def test_aotautograd_saves_and_finds_an_entry_through_the_patched_names():
    expect_parameters(autograd_cache, "autograd_cache_key", "gm|mod", "example_inputs", "config")
    expect_parameters(autograd_cache.AOTAutogradCache, "_lookup", "key")
    expect_parameters(autograd_cache.AOTAutogradCache, "save", "key", "entry", "remote")
    place, compiled, found = InMemory(), [], []

    def backend(gm, inputs):
        compile_graph = lambda module, *_: compiled.append(module) or Deferred(make_program)
        with caching(place) as loaded:
            function = aot.trace(gm, inputs, lambda module: None, None, compile_graph)
        found.extend(loaded)
        return function

    x = torch.randn(3)
    for _ in range(2):
        torch.compiler.reset()
        assert torch.equal(torch.compile(lambda x: x.sin(), backend=backend)(x), x.sin())
        assert len(place) == 1, no_effect("the patch of autograd_cache_key or of save")
    assert (len(compiled), len(found)) == (1, 1), no_effect("the patch of _lookup")


def test_torchs_serializable_function_costs_a_python_frame():
    """tests/runtime/test_graph_cache.py checks that a compiled function is left without that frame."""
    for module in autograd_cache, graph_compile:
        expect_parameters(module, "SerializableCompiledFunction", "compiled_fn", "serialize_fn")
        call = inspect.getattr_static(module.SerializableCompiledFunction, "__call__")
        assert inspect.isfunction(call), not_needed("the patch of SerializableCompiledFunction")
