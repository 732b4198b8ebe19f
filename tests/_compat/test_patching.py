"""A patch holds inside its compile and on its thread, and nowhere else."""

import contextlib
import logging
import re
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import fx
from torch._dynamo import callback_handler
from torch._functorch import config
from torch._functorch.aot_autograd import aot_function
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx.experimental.proxy_tensor import make_fx

import fxfuse
from fxfuse._compat import patching
from fxfuse._compat.patching import configured, shadowing, wrapping
from fxfuse.frontend import capture
from fxfuse.frontend.capture.dispatch import AS_IN_EAGER
from fxfuse.tools.isolation import private_compile
from tests._compat.support import fake_tensors, targets

aten = torch.ops.aten
CONFIGS = config, torch._dynamo.config, torch._inductor.config
# Each attribute that a compile patches, and the file that tests it against torch.
TESTED_IN = {
    "test_aot": {"py_kernels", "_dispatch_cache", "is_impure", "_functionalize_is_multi_output_view"}
    | {"OutputAliasInfo"},
    "test_aot_cache": {"autograd_cache_key", "_lookup", "save", "SerializableCompiledFunction"},
    "test_autograd": {"post_compile", "setup_stacktrace_preservation_hooks"},
    "test_dynamo": {"get_code_state"},
    "test_fakes": {"dispatch"},
    "test_frames": {"_get_handlers", "handler", "get_overridable_functions"}
    | {"method_add_", "method_addcmul_", "method_addcdiv_"},
    "test_joint": {"choose_saved_values_set", "reordering_to_mimic_autograd_engine"},
    "test_patching": {"user_override"},
    "test_rewriting": {"__getitem__"},
    "test_tensors": {"__init__"},
}


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def tagging(tag):
    return lambda original, *args: original(*args) + tag


def test_wrappers_nest_on_their_own_thread_and_come_off_after_an_error():
    owner = types.SimpleNamespace(greet=(greet := lambda: "hi"))
    with pytest.raises(KeyError), wrapping(owner, "greet", tagging("1")):
        with wrapping(owner, "greet", tagging("2")):
            assert (owner.greet(), elsewhere(owner.greet)) == ("hi12", "hi")
        assert owner.greet() == "hi1"
        raise KeyError
    assert owner.greet is greet


def test_a_thread_keeps_its_patch_when_one_that_came_earlier_leaves():
    owner = types.SimpleNamespace(greet=(greet := lambda: "hi"))
    with ThreadPoolExecutor(1) as other, contextlib.ExitStack() as theirs:
        other.submit(theirs.enter_context, wrapping(owner, "greet", tagging("1"))).result()
        with wrapping(owner, "greet", tagging("2")):
            assert (owner.greet(), other.submit(owner.greet).result()) == ("hi2", "hi1")
            other.submit(theirs.close).result()
            assert (owner.greet(), other.submit(owner.greet).result()) == ("hi2", "hi")
    assert owner.greet is greet


def test_each_thread_writes_to_the_value_that_it_sees():
    class Box:
        def __init__(self, size):
            self.size = size

    shadowed, plain = Box(1), Box(2)
    with shadowing(Box, "size", [(shadowed, 10)]):
        shadowed.size += 1
        elsewhere(lambda: setattr(shadowed, "size", shadowed.size + 4))
        assert (shadowed.size, plain.size, Box(3).size) == (11, 2, 3)
    assert shadowed.size == 5 and "size" not in vars(Box)


def test_a_setting_is_the_threads_own_even_where_torchs_are_shared():
    with config.patch(cse=False):
        is_shared = not elsewhere(lambda: config.cse)
    entry = config._config["cse"]
    assert is_shared == isinstance(entry.user_override, bool), "torch keeps its settings in a new way"
    with configured(config, cse=False):
        with config.patch(cse=True):
            assert config.cse
        assert (config.cse, elsewhere(lambda: config.cse)) == (False, True)
    assert config.cse


def test_nothing_else_in_the_package_patches_torch():
    patches = re.compile(r"\bmock\b|config\.patch\(|py_kernels(\[.*\] =|\.(pop|update|clear))")
    sources = {path: path.read_text() for path in Path(fxfuse.__file__).parent.rglob("*.py")}
    assert [path.name for path, source in sources.items() if patches.search(source)] == ["patching.py"]
    users = {path.parent.name for path, source in sources.items() if "_compat.patching" in source}
    assert users == {"_compat"}


def training_step(x, rate):
    """Its tensor `alpha` has Dynamo trace it again."""
    return x.sin().add_(x, alpha=rate), x.cos()


def compile_pausing_in_the_partitioner(monkeypatch, pause):
    """Nearly every patch is in force there."""
    choose_saved, calls, thread = capture.choose_saved, [], threading.get_ident()

    def pausing(*args):
        assert threading.get_ident() == thread, "another thread's partitioner is patched"
        calls.append(pause())
        return choose_saved(*args)

    monkeypatch.setattr(capture, "choose_saved", pausing)
    with private_compile(training_step, backend="fxfuse", options={"on_error": "raise"}) as compiled:
        compiled.function(torch.randn(4, requires_grad=True), torch.tensor(0.5))
    return calls


def settings():
    return [{name: repr(getattr(each, name)) for name in each._config} for each in CONFIGS]


@pytest.mark.parametrize("fails", [False, True])
def test_a_compile_leaves_torch_as_it_was(monkeypatch, fails):
    originals, switched = {}, patching._switched
    current = lambda owner, name: vars(owner).get(name) if isinstance(owner, type) else getattr(owner, name)

    def note(owner, name, *rest):
        originals.setdefault((id(owner), name), (owner, name, current(owner, name)))
        return switched(owner, name, *rest)

    def state():
        kernels = {op: dict(op.py_kernels) for op in AS_IN_EAGER}
        muted = logging.getLogger("torch._subclasses.fake_tensor").filters[:]
        return (
            settings(),
            kernels,
            muted,
            callback_handler.end_callbacks[:],
            set(fx.node._side_effectful_functions),
        )

    monkeypatch.setattr(patching, "_switched", note)
    before = state()
    with pytest.raises(Exception, match="division by zero") if fails else contextlib.nullcontext():
        assert compile_pausing_in_the_partitioner(monkeypatch, lambda: 1 / (not fails)) == [1]
    assert state() == before
    assert [
        name for owner, name, original in originals.values() if current(owner, name) is not original
    ] == []
    assert not any(patching._thread.patches.values())
    names = {name for _, name in originals}
    assert len(names) > 12
    assert names <= set().union(*TESTED_IN.values()), "a new patch needs a test of its own"


def what_torch_does():
    """The work of another backend, of export, of make_fx and of fake tensors, where a patch would show."""

    class Net(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.hardshrink(x.sin() * x.sin()), x**0

    graphs, x = [], torch.ones(4, requires_grad=True)
    record = lambda gm, _: graphs.append(targets(gm.graph)) or gm
    first, _ = aot_function(Net(), record, partition_fn=min_cut_rematerialization_partition)(x)
    first.sum().backward()
    graphs.append(targets(torch.export.export(Net(), (x,)).run_decompositions({}).graph))
    with fake_tensors(torch.ones(4).long(), torch.ones(3, 1, 5).permute(2, 1, 0)) as (classes, permuted):
        graphs.append(targets(make_fx(lambda x: aten.one_hot(x, 3))(classes).graph))
        strides = permuted.view(5, 1, 3, 1).stride()
    return graphs, strides, settings()


def test_another_thread_sees_torch_unpatched_during_a_compile(monkeypatch):
    usual = elsewhere(what_torch_does)
    assert compile_pausing_in_the_partitioner(monkeypatch, lambda: elsewhere(what_torch_does)) == [usual]


def test_a_backward_is_traced_with_autograds_threads_off(monkeypatch):
    seen = lambda: (threading.get_ident(), torch.autograd.is_multithreading_enabled())
    found = compile_pausing_in_the_partitioner(monkeypatch, seen)
    assert found == [(threading.get_ident(), False)], "a CUDA backward would be traced without the patches"
