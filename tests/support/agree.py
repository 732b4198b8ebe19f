"""Holds a compiled function against eager, in everything that a caller can see."""

import contextlib
import copy
import statistics
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from fxfuse.compiler import Compiler
from fxfuse.ir.steps import Call

STRICT = {"interpret": True, "on_error": "raise", "fusion_threshold": 1}


@dataclass
class Built:
    """The programs that the backend made."""

    plans: list = field(default_factory=list)

    @property
    def kernels(self):
        return [kernel for plan in self.plans for kernel in plan.kernels.values()]

    @property
    def tiles(self):
        return [member for plan in self.plans for launch in plan.kernels for member in launch.members]

    @property
    def eager_calls(self):
        commands = (command for plan in self.plans for command in plan.program.commands)
        return {call.origin.op: call.reason for call in commands if isinstance(call, Call) and call.reason}


@contextlib.contextmanager
def watching():
    built, specialize = Built(), Compiler.specialize

    def watched(*args):
        built.plans.append(specialize(*args))
        return built.plans[-1]

    with mock.patch.object(Compiler, "specialize", watched):
        yield built


@contextlib.contextmanager
def fusing(*eager):
    """What is compiled inside must become kernels, but for the `eager` ops."""
    with watching() as built:
        yield
    assert built.kernels and set(built.eager_calls) <= set(eager), built.eager_calls


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def observe(fn, args):
    """Call, and record the outputs, the arguments afterwards, and the gradients."""
    torch.manual_seed(0)
    outputs = tensors(fn(*args))
    inputs = tensors(args) + (
        list(fn.state_dict(keep_vars=True).values()) if isinstance(fn, torch.nn.Module) else []
    )
    leaves = [t for t in inputs if t.requires_grad and t.is_leaf]
    roots = [t for t in outputs if t.requires_grad]
    gradients = []
    if leaves and roots:
        torch.manual_seed(1)
        seeds = [torch.randn(t.shape, device=t.device).bfloat16().to(t.dtype) for t in roots]
        gradients = list(torch.autograd.grad(roots, leaves, seeds, materialize_grads=True))
    return {"output": outputs, "argument": inputs, "gradient": gradients}


def _sharing(seen):
    """For each argument and output, the position of the first with the same storage."""
    plain = [t for t in seen["argument"] + seen["output"] if t.layout == torch.strided and t.numel()]
    addresses = [t.untyped_storage().data_ptr() for t in plain]
    return [addresses.index(address) for address in addresses]


def _layout(t):
    """The strides that can affect an address."""
    return t.layout == torch.strided and [s for n, s in zip(t.shape, t.stride()) if n > 1 and t.numel()]


def _widened(t):
    """Few ops take a float8."""
    return t.float() if t.is_floating_point() and t.itemsize == 1 else t


def assert_same(got, want, exact=False, scaled=None, **tolerance):
    """`scaled` is for deep programs: errors go by the size of a tensor, or of its kind if it cancels."""
    for role in want:
        sizes = [
            _widened(t).detach().abs().max().item() for t in want[role] if scaled and t.is_floating_point()
        ]
        assert len(got[role]) == len(want[role]), f"the number of {role}s differs"
        for position, (a, b) in enumerate(zip(got[role], want[role])):
            where = f"{role} {position}"
            assert a.dtype == b.dtype, f"{where}: {a.dtype}, not {b.dtype}"
            a, b = _widened(a), _widened(b)
            if sizes and b.is_floating_point():
                tolerance = {
                    "rtol": 0,
                    "atol": scaled * max(b.detach().abs().max().item(), statistics.median(sizes)),
                }
            usual = {"rtol": 1e-4, "atol": 1e-5} if b.dtype == torch.float32 else {}
            limits = (
                {"rtol": 0, "atol": 0}
                if exact or not (b.is_floating_point() or b.is_complex())
                else tolerance or usual
            )
            torch.testing.assert_close(
                a, b, equal_nan=True, msg=lambda text, at=where: f"{at}: {text}", **limits
            )
            if exact and b.is_floating_point():
                assert torch.equal(a[b == 0].signbit(), b[b == 0].signbit()), f"{where}: sign of zero"
            if role != "gradient":
                assert _layout(a) == _layout(b), f"{where}: strides {a.stride()}, not {b.stride()}"
                assert a.requires_grad == b.requires_grad, f"{where}: requires_grad"
    assert _sharing(got) == _sharing(want), f"storage is shared as {_sharing(got)}, not {_sharing(want)}"


def assert_agrees(fn, args, *, exact=False, options=None, eager=(), launches=None, dynamic=None, **tolerance):
    """Compile `fn` and compare it with eager, on copies of `args`: one tuple, or a list of them.

    Kernels must have been generated, and no op may have fallen back unless `eager` names it.
    """
    calls = args if isinstance(args, list) else [args]
    own = copy.deepcopy(fn) if isinstance(fn, torch.nn.Module) else fn
    compiled = torch.compile(
        own, backend="fxfuse", options=STRICT | (options or {}), fullgraph=True, dynamic=dynamic
    )
    with watching() as built:
        for call in calls:
            want = observe(fn, copy.deepcopy(call))
            assert_same(observe(compiled, copy.deepcopy(call)), want, exact, **tolerance)
    assert built.kernels, f"no kernel was generated: {built.eager_calls}"
    unexpected = {op: reason for op, reason in built.eager_calls.items() if op not in eager}
    assert not unexpected, f"fell back to eager: {unexpected}"
    assert launches in (None, len(built.kernels)), [kernel.name for kernel in built.kernels]
    return built
