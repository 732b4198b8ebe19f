"""The verifier finds each fault that is planted here, and the fixture that runs it fails a test."""

from dataclasses import replace

import pytest
import torch

from fxfuse import compiler
from fxfuse.ir.buffers import packed
from fxfuse.ir.expr import Expr, reduce
from fxfuse.ir.index import ZERO, axis, shifted, within
from fxfuse.ir.launches import Launch, Tiled
from fxfuse.ir.sizes import symbol
from fxfuse.ir.steps import Call, Graph, Kernel, Origin, Store
from fxfuse.schedule.memory import plan_memory
from tests.support.ir_verifier import verify
from tests.support.verifying import memory_faults, schedule_faults, verifying

SIZE = symbol("s0", 8, least=2)
X, Y, Z, W = (packed(name, [SIZE], torch.float32, torch.device("cpu")) for name in "xyzw")
NEW_X = X.next_version("new_x")
AT, OTHER = axis(SIZE), axis(SIZE)


def load(buffer, at=AT):
    return buffer.view()[[at]]


def kernel(buffer, value, at=AT):
    return Kernel((Store(buffer, shifted(at), value, frozenset()),))


def graph(*steps, returns=Y):
    return Graph("inference", (X,), {}, (), steps, (returns.view(),))


def raw(op, *args, dtype=torch.float32):
    return kernel(Y, Expr(op, args, dtype))


COPY, UPDATE = kernel(Y, load(X)), kernel(NEW_X, load(X) + 1)
HALF_OF_Z = kernel(Z, load(X, ZERO), axis(4))
FAULTS = {
    "mixed operands": (graph(raw("add", load(X), load(X).to(torch.float64))), "wrong types"),
    "an operand that it doesn't take": (graph(raw("xor", load(X), load(X))), "wrong types"),
    "an operand too few": (graph(raw("add", load(X))), "wrong types"),
    "a comparison that isn't boolean": (graph(raw("lt", load(X), load(X))), "wrong types"),
    "a condition that isn't boolean": (graph(raw("where", load(X), load(X), load(X))), "wrong types"),
    "a bitcast to another width": (graph(raw("bitcast", load(X).to(torch.float16))), "wrong types"),
    "a store with no cast": (graph(kernel(Y, load(X) < 0)), "torch.bool is stored in y"),
    "a load past the end": (graph(kernel(Y, load(X, shifted(AT, 1)))), "x is out of bounds"),
    "a store before the start": (graph(kernel(Y, load(X), shifted(AT, -1))), "y is out of bounds"),
    "too wide a guard": (graph(kernel(Y, load(X, within(shifted(AT, -1), SIZE + 1)))), "out of bounds"),
    "an axis that nothing reduces": (graph(kernel(Y, load(X, OTHER))), "out of scope"),
    "a reversal in place": (graph(kernel(NEW_X, load(X, shifted(AT, SIZE - 1, -1))), returns=NEW_X), "races"),
    "a broadcast in place": (graph(kernel(NEW_X, load(X) - load(X, ZERO)), returns=NEW_X), "races"),
    "a read before the write": (graph(kernel(Y, load(Z)), kernel(Z, load(X))), "reads z before"),
    "a read between pieces": (graph(HALF_OF_Z, kernel(Y, load(Z)), HALF_OF_Z), "reads z before"),
    "an output that nothing writes": (graph(COPY, returns=Z), "reads z before"),
    "a read after the overwrite": (graph(UPDATE, COPY), "uses x after new_x"),
    "an overwritten output": (graph(UPDATE, returns=X), "uses x after new_x"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found(name):
    faulty, message = FAULTS[name]
    (fault,) = verify(faulty)
    assert message in fault


def test_stores_that_overlap_are_found():
    a, b = axis(3), axis(3)
    windows = replace(Y.view(), sizes=(3, 3), strides=(2, 1))
    (fault,) = verify(graph(kernel(Y, load(X, a), windows.address([a, b]))))
    assert "one address of y" in fault


def test_their_sound_forms_pass():
    padded = load(X, within(shifted(AT, 1), SIZE))
    assert not verify(graph(kernel(Y, padded - reduce("sum", load(X, OTHER), [OTHER])), UPDATE))
    chunked = within(shifted(AT, 1), SIZE)
    assert not verify(graph(kernel(NEW_X, load(X, chunked) + 1, chunked), returns=NEW_X))


def launch(*kernels):
    return Launch(tuple(Tiled(each, ()) for each in kernels))


def test_faults_of_order_are_found():
    first, second = (Call(print, (), {}, None, Origin(n, "", "", ""), None, ordered=True) for n in range(2))
    whole = graph(first, second, COPY, UPDATE)
    faults = lambda *commands: " ".join(schedule_faults(whole, commands))
    assert not faults(launch(COPY), first, launch(UPDATE), second)
    assert "after new_x" in faults(first, second, launch(COPY, UPDATE))
    assert "changed their order" in faults(second, first, launch(COPY), launch(UPDATE))
    assert "only one of" in faults(first, second, launch(COPY))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, ""),
        ({W: {"reuses": Z}}, "uses z, whose memory has gone to w"),
        ({Z: {"offset": 0}, W: {"offset": 16}}, "uses z, whose memory has gone to w"),
        ({Z: {"offset": 500}}, "doesn't fit in the arena"),
        ({Z: {"last": 1}}, "uses z after it is freed"),
        ({Y: {"reuses": X}}, "the caller can see x"),
    ],
)
def test_faults_of_memory_are_found(changes, message):
    steps = kernel(Z, load(X)), kernel(W, load(X)), kernel(Y, load(Z) + load(W))
    program = replace(plan_memory(graph(*steps), list(map(launch, steps)), "naive"), arena_bytes=512)
    for value, fields in changes.items():
        for name, new in fields.items():
            setattr(program.storages[value], name, program.storages.get(new, new))
    faults = " ".join(memory_faults(program))
    assert message in faults and bool(faults) == bool(message)


@pytest.mark.filterwarnings("ignore:fxfuse runs a graph in eager")
def test_a_faulty_stage_is_named_even_if_the_graph_then_runs_in_eager(interpreter, monkeypatch, ir_faults):
    def fail(graph):
        raise RuntimeError("a later stage trips over it")

    monkeypatch.setattr(compiler, "split_reductions", lambda graph, backend: replace(graph, steps=()))
    monkeypatch.setattr(compiler, "reduce_peak_memory", fail)
    options = {"interpret": True, "on_error": "eager"}
    with verifying() as faults:
        result = torch.compile(lambda x: x * 2 + 1, backend="fxfuse", options=options)(torch.ones(3))
    assert result.tolist() == [3, 3, 3] and faults[0].startswith("after split_reductions: step 0 reads")
    assert ir_faults[0].startswith("after fuse"), "so every test is checked, and this one would have failed"
    ir_faults.clear()
