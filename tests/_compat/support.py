"""Checks that torch is still what a patch takes it for. Their messages say what to do if it isn't."""

import contextlib
import inspect

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fxfuse._compat import patching


def not_needed(patch):
    return f"torch {torch.__version__} does this itself: drop {patch} once every supported version does"


def no_effect(patch):
    return f"{patch} has lost its effect in torch {torch.__version__}: read how torch uses what it patches"


def expect_parameters(owner, name, *names):
    """The function's first parameters. A wrapper hands on, or ignores, any that follow them."""
    where = f"{owner.__name__}.{name}"
    assert hasattr(owner, name), f"fxfuse patches {where}, which torch {torch.__version__} doesn't have"
    found = list(inspect.signature(getattr(owner, name)).parameters)
    matches = len(found) >= len(names) and all(a in b.split("|") for a, b in zip(found, names))
    assert matches, f"the patch of {where} expects the parameters {names}, but they are now {found}"


@contextlib.contextmanager
def unpatched(monkeypatch, left_out):
    """Inside, fxfuse compiles without its patch of the attribute of this name."""
    switched = patching._switched
    leave_out = lambda owner, name, *rest: (
        contextlib.nullcontext() if name == left_out else switched(owner, name, *rest)
    )
    with monkeypatch.context() as patch:
        patch.setattr(patching, "_switched", leave_out)
        torch.compiler.reset()
        yield
    torch.compiler.reset()


@contextlib.contextmanager
def fake_tensors(*reals, dynamic=False):
    """Ops run on these as they do while a graph is traced."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_fallback_kernels=False)
    fakes = [mode.from_tensor(each, static_shapes=not dynamic) for each in reals]
    with mode, enable_python_dispatcher():
        yield fakes


def targets(graph):
    return [node.target for node in graph.nodes if node.op.startswith("call")]
