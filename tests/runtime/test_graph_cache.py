"""Warm starts: what is found again, and what never may be."""

import contextlib
import errno
import functools
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fxfuse
from fxfuse import cache
from fxfuse.backends import choice
from fxfuse.backends.triton import platforms
from fxfuse.backends.triton.backend import InterpreterBackend
from fxfuse.errors import BuildError, LoadError
from fxfuse.ir.backend import WORTH_A_KERNEL
from fxfuse.runtime import graph_cache
from tests.support.agree import STRICT, assert_same, observe, watching

pytest.importorskip("triton")
READ = graph_cache.GraphCacheEntry.read
FACTOR = 2


@pytest.fixture(autouse=True)
def warm_starts(cold_starts, monkeypatch):
    monkeypatch.setattr(graph_cache.GraphCacheEntry, "read", READ)


@dataclass
class Start:
    compiled: object
    cold: bool


def start(fn, *args, dynamic=None, **options):
    """Compile as a new process would, and compare with eager."""
    torch.compiler.reset()
    compiled = torch.compile(fn, backend="fxfuse", fullgraph=True, dynamic=dynamic, options=STRICT | options)
    copies = lambda: [x.detach().clone().requires_grad_(x.requires_grad) for x in args]
    with watching() as built:
        assert_same(observe(compiled, copies()), observe(fn, copies()))
    return Start(compiled, cold=bool(built.plans))


def entries():
    return sorted((cache.folder() / graph_cache.KIND).glob("*"))


def gate(x):
    return torch.relu(x + 1) * x


def writes(x):
    x.mul_(2).add_(1)
    return x.t().softmax(0)


def constant(x):
    return (x * torch.tensor([1.0, 2.0, 3.0, 4.0]) + 1).sin()


def data_dependent(x):
    return x[x > 0].exp() * 2


def checkpointed(x):
    return checkpoint(gate, x, use_reentrant=False).sum(0)


def casts(x):
    with torch.autocast("cpu", torch.bfloat16):
        return (x @ x.t()).float().relu() + 1


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.sin() + 1

    @staticmethod
    def backward(ctx, grad):
        return grad * FACTOR


@pytest.mark.parametrize(
    ("fn", "train"),
    [(writes, False), (constant, True), (data_dependent, False), (checkpointed, True), (casts, True)],
)
def test_a_second_start_plans_nothing(fn, train):
    x = torch.randn(6, 4, requires_grad=train)
    assert [start(fn, x).cold for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("fn", "train"),
    [(lambda x: ((y := x**2 + 1), y[1:3], y.view(-1)), True), (lambda x: (writes(x), x[1:]), False)],
    ids=["of a result", "of a written argument"],
)
def test_returned_views_are_cached_only_where_torch_can_pickle_them(fn, train):
    x = torch.randn(6, 4, requires_grad=train)
    assert [start(fn, x).cold for _ in range(2)] == [True, torch.__version__ < (2, 14)]


SCRIPT = """
import sys, torch
from torch._functorch import aot_autograd
from fxfuse.compiler import Compiler
if sys.argv[1] == "warm":
    aot_autograd.create_aot_state = Compiler.fuse = Compiler.specialize = None
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))
compiled = torch.compile(model, backend="fxfuse", options={"interpret": True, "on_error": "raise"})
x = torch.randn(4, 8)
with torch.no_grad():
    print(compiled(x).tolist())
loss = compiled(x).square().sum()
for _ in range(2):
    loss.backward(retain_graph=True)
print([p.grad.tolist() for p in model.parameters()])
assert not {"matplotlib", "jinja2", "fxfuse.tools.compare"} & set(sys.modules)
"""


def test_another_process_neither_traces_nor_plans_and_gives_the_same_bits(tmp_path):
    def run(kind, seed):
        variables = {"PYTHONHASHSEED": seed, "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        command = [sys.executable, "-c", SCRIPT, kind]
        return subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE)

    racing = [run("cold", "1"), run("cold", "2")]
    printed = [each.communicate()[0] for each in racing]
    printed.append((last := run("warm", "3")).communicate()[0])
    assert [each.returncode for each in (*racing, last)] == [0, 0, 0]
    assert len(set(printed)) == 1 and len(entries()) == 2
    assert not list(tmp_path.glob("aotautograd"))


def test_a_loaded_graph_is_planned_for_new_kinds_of_call_as_a_fresh_one_is():
    def fn(x):
        return F.pad(x, (1, 2)).softmax(-1) + x.sum()

    texts = []
    for cold in (True, False):
        started = start(fn, torch.randn(4, 16), dynamic=True)
        with watching() as built:
            for x in (torch.randn(3, 301), torch.randn(65)[1:].view(4, 16).detach()):
                assert_close(started.compiled(x), fn(x))
        assert started.cold == cold and built.kernels
        texts.append([kernel.source for kernel in built.kernels])
    assert texts[0] == texts[1]


def test_guards_made_while_tracing_come_back():
    def sliced(x):
        return x[:8].relu() * 2

    assert start(sliced, torch.randn(12), dynamic=True).cold
    started = start(sliced, torch.randn(12), dynamic=True)
    assert not started.cold
    assert_close(started.compiled(x := torch.randn(5)), sliced(x))


def test_a_steady_call_has_no_frame_between_torch_and_the_program(monkeypatch):
    callers, empty = [], platforms.interpreter.poisoned_empty
    spy = lambda *args: callers.append(sys._getframe(2).f_code.co_filename) or empty(*args)
    monkeypatch.setattr(platforms.interpreter, "poisoned_empty", spy)
    assert [start(gate, torch.randn(4)).cold for _ in range(2)] == [True, False]
    assert callers[0] == callers[1] and os.path.dirname(fxfuse.__file__) not in callers[0]


@contextlib.contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


def attention(x):
    return F.scaled_dot_product_attention(x, x, x) * (torch.arange(4) / 3)


def test_the_key_covers_settings_and_arguments(monkeypatch):
    x = torch.randn(1, 2, 4, 4)
    assert [start(attention, x).cold for _ in range(2)] == [True, False]
    for context in [
        setting(torch.set_default_dtype, torch.float64, torch.float32),
        setting(torch.use_deterministic_algorithms, True, False),
        torch.autocast("cpu", torch.bfloat16),
        torch.inference_mode(),
        sdpa_kernel(SDPBackend.MATH),
        torch._functorch.config.patch(activation_memory_budget=0.5),
        torch.compiler.config.patch(cache_key_tag="other"),
    ]:
        with context:
            assert start(attention, x).cold, context
    for other in (x.double(), x.transpose(1, 2).contiguous().transpose(1, 2), x.clone().requires_grad_()):
        assert start(attention, other).cold
    assert start(attention, x, numerics="fast").cold and start(attention, x, fuse=False).cold
    assert not start(attention, x).cold
    monkeypatch.setattr(choice, "INTERPRETER", replace(choice.INTERPRETER, processors=2))
    assert start(attention, x).cold
    monkeypatch.setattr(graph_cache, "SOURCE", "edited")
    assert start(attention, x).cold


def test_the_key_covers_what_the_graphs_text_leaves_out(monkeypatch):
    def written(number=0.0, marked=False):
        def fn(x):
            with torch.fx.traceback.annotate({WORTH_A_KERNEL: marked}):
                return (x * number).exp()

        return fn

    x = torch.randn(4, requires_grad=True)
    assert [start(written(), x).cold for _ in range(2)] == [True, False]
    assert start(written(number=-0.0), x).cold and start(written(marked=True), x).cold
    assert start(lambda x: x.sin() + 1, x).cold
    assert start(lambda x: x.sin() + 1, x).cold, "kernels quote the user's line"
    custom = lambda x: Doubled.apply(x)
    assert [start(custom, x).cold for _ in range(2)] == [True, False]
    monkeypatch.setitem(globals(), "FACTOR", 3)
    assert start(custom, x).cold


def test_the_key_covers_what_rules_did():
    def doubling(replacement):
        return fxfuse.rule(lambda x: x * 2, numerics="exact")(replacement)

    fn, x = lambda x: (x * 2).sin(), torch.randn(4)
    rules = [doubling(lambda x: x + x), doubling(lambda x: x + x), doubling(lambda x: x - x.neg())]
    assert [start(fn, x, rules=[each]).cold for each in rules] == [True, False, True]


@torch.library.custom_op("test_warm::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


@torch.compiler.allow_in_graph
def opaque(x):
    return x * 2


def with_policy(x):
    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.relu.default])
    return checkpoint(gate, x, use_reentrant=False, context_fn=policy)


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (lambda x: gate(twice(x.detach())), {}),
        (lambda x: gate(opaque(x)), {}),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x.detach()]), {}),
        (with_policy, {}),
        (gate, {"verify": True}),
    ],
    ids=["custom op", "allow_in_graph", "cond", "checkpoint policy", "verify"],
)
def test_what_the_key_cannot_describe_is_not_cached(fn, options):
    assert start(fn, torch.randn(4, requires_grad=True), **options).cold and not entries()


def test_writes_to_arguments_that_share_memory_are_not_confused_with_others():
    def fn(x, y):
        x.add_(1)
        return x * y

    for begin in (None, 2, 4, 2, None):
        torch.compiler.reset()
        results = []
        for each in (torch.compile(fn, backend="fxfuse", options=STRICT), fn):
            base = torch.arange(8.0)
            y = torch.ones(4) if begin is None else base[begin : begin + 4]
            results.append((each(base[:4], y), base))
        assert_close(*results)


def test_torchs_switch_turns_it_off():
    with torch._functorch.config.patch(enable_autograd_cache=False):
        assert start(gate, torch.randn(4)).cold and not entries()


def test_a_damaged_entry_or_one_that_others_could_write_costs_a_recompile():
    x = torch.randn(4)
    start(gate, x)
    (entry,) = entries()
    assert entry.stat().st_mode & 0o077 == entry.parent.stat().st_mode & 0o077 == 0
    whole = entry.read_bytes()
    flipped = whole[:-200] + bytes([whole[-200] ^ 1]) + whole[-199:]
    for damaged in (whole[: len(whole) // 2], b"", flipped):
        entry.write_bytes(damaged)
        assert start(gate, x).cold
    entry.chmod(0o666)
    assert [start(gate, x).cold for _ in range(2)] == [True, False]


def test_an_entry_that_cannot_be_unpickled_is_replaced(monkeypatch):
    x, write = torch.randn(4), cache.write
    with monkeypatch.context() as patch:
        patch.setattr(cache, "write", lambda kind, key, data: write(kind, key, data[:100]))
        start(gate, x)
    assert [start(gate, x).cold for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("owner", "name", "code"), [(tempfile, "mkstemp", errno.EROFS), (os, "replace", errno.ENOSPC)]
)
def test_a_read_only_or_full_disk_costs_a_recompile(monkeypatch, owner, name, code):
    def refuse(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(owner, name, refuse)
    assert all(start(gate, torch.randn(4)).cold for _ in range(2)) and not entries()


def test_a_kill_in_mid_write_leaves_no_entry():
    code = "import os; from fxfuse import cache; os.replace = lambda *_: os._exit(9); "
    assert subprocess.run([sys.executable, "-c", code + "cache.write('graphs', 'key', b'x')"]).returncode == 9
    assert entries() and cache.read("graphs", "key") is None


def test_the_least_recently_used_entries_go_and_other_files_stay(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for age, key in [(30, "used"), (20, "old"), (10, "new")]:
        cache.write("graphs", key, bytes(1000))
        os.utime(cache.folder() / "graphs" / cache.digest(key), (time.time() - age,) * 2)
    (notes := cache.folder() / "graphs" / "notes.txt").write_bytes(bytes(5000))
    cache.read("graphs", "used")
    cache.write("graphs", "newest", bytes(1000))
    assert [key for key in ("used", "old", "new", "newest") if not cache.read("graphs", key)] == ["old"]
    assert notes.exists()


@pytest.mark.parametrize("on_error", ["eager", "raise"])
def test_a_loaded_graph_whose_kernel_fails_honours_on_error(monkeypatch, on_error):
    def fail(backend, sources):
        raise LoadError(dict.fromkeys(sources, BuildError("no luck")))

    start(constant, torch.randn(2, 4), on_error=on_error)
    started = start(constant, torch.randn(2, 4), on_error=on_error)
    monkeypatch.setattr(InterpreterBackend, "load", fail)
    misaligned = torch.randn(9)[1:].view(2, 4).detach()
    with pytest.raises(BuildError) if on_error == "raise" else pytest.warns(match="no luck"):
        assert_close(started.compiled(misaligned), constant(misaligned))
    assert not started.cold and not entries()
