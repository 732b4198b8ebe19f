"""The user's program and its inputs, callable again and again from the same state."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fxfuse._compat.measuring import inside_func_transform
from fxfuse._compat.storage import tree_leaves
from fxfuse.numerics.reference import Substitution
from fxfuse.tools.compare.result import BOTH_WAYS, INFERENCE, OPTIMIZER_STEP, TRAINING_STEP
from fxfuse.tools.isolation import stand_ins
from fxfuse.tools.reach import reach, tensors
from fxfuse.tools.snapshot import Snapshot

_BACKWARDS = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


@dataclass(frozen=True)
class Observation:
    """Copies of all that one call produced, by name."""

    outputs: dict[str, Any]  # tensors and Python scalars, and then the tensors that the call wrote to
    gradients: dict[str, Tensor]
    untouched: dict[str, Tensor]  # the rest of the state; not copies
    random: bool

    def items(self) -> dict[str, Any]:
        return self.outputs | self.gradients


class Subject:
    def __init__(self, fn: Any, args: Any, kwargs: Any, snapshot: Snapshot, backward: bool) -> None:
        self.fn, self.backward = fn, backward
        self.needs_grad = backward  # whether calls must run with gradients on
        self.kind = BOTH_WAYS if backward else INFERENCE
        self.writes = False  # whether a call was seen to change its own inputs
        self._given, self._snapshot = (args, kwargs), snapshot
        self._cotangents: list[Tensor] = []
        self._renew()
        snapshot.add((self.args, self.kwargs))

    def state(self) -> dict[str, Tensor]:
        return tensors({"args": self.args, "kwargs": self.kwargs, "model": self.fn})

    def settle(self) -> None:
        """Find the state that every call will start from.

        That is the state as given, unless the first call builds something that the second only uses,
        such as an optimizer's moments. Undoing that would make each call a first one, and a recompile.
        """
        self._first_run()
        if self._snapshot.edits():
            self._renew()
            later = Snapshot(self.fn, (self.args, self.kwargs))
            self._run(_Watch(later))
            if not later.edits():
                self._snapshot = later
        self.reset()

    def _first_run(self) -> None:
        """Finds what kind of program it is. One that runs a backward of its own gets gradients turned on."""
        watch = _Watch(self._snapshot)
        try:
            self._run(watch)
        except Exception as error:
            if self.needs_grad:
                raise
            self.reset()
            self.needs_grad = True
            try:
                self._run(watch)
            except Exception:
                if watch.saw_backward:
                    raise
            if not watch.saw_backward:
                raise error
        learns = any(x.requires_grad and not self._snapshot.is_unchanged(x) for x in self._weights())
        if watch.saw_backward:
            self.kind = TRAINING_STEP if learns else BOTH_WAYS
        elif learns and any(isinstance(x.value, Optimizer) for x in reach({"": (self._given, self.fn)})):
            self.kind = OPTIMIZER_STEP
        if self.backward and self.kind == TRAINING_STEP:
            raise ValueError("this is a training step, which runs its own backward: don't ask for another")

    def _weights(self) -> list[Tensor]:
        return [x for x in self.state().values() if x.is_leaf and self._snapshot.has_memory_of(x)]

    def _run(self, watch: "_Watch") -> None:
        """A call also shows the tensors that no search can find, as in another module's globals."""
        with torch.compiler.set_stance("force_eager"), torch.set_grad_enabled(self.needs_grad), watch:
            self.fn(*self.args, **self.kwargs)

    def reset(self) -> None:
        self.writes |= self._snapshot.restore()
        if self.writes:
            self._renew()

    def _renew(self) -> None:
        self.args, self.kwargs = stand_ins(self._given)
        self._inputs = [(name, x) for name, x in self.state().items() if x.requires_grad and self.backward]
        self._edges = _edges(self._inputs)

    def step(self, run: Callable[..., Any]) -> Callable[[], Any]:
        """One call of `run`, and of its backward, with as little around it as can be."""
        if not self.backward:
            return lambda: run(*self.args, **self.kwargs)
        return lambda: self._gradients(run(*self.args, **self.kwargs), self._edges)

    def observe(
        self,
        run: Callable[..., Any],
        *,
        seed: int | None = None,
        substitution: Substitution | None = None,
        around: contextlib.AbstractContextManager[Any] | None = None,
    ) -> Observation:
        """Calls `run` inside `around`, and leaves the state as it was."""
        torch.compiler.cudagraph_mark_step_begin()
        inputs = list(self._inputs)
        if substitution:  # a custom autograd function gets the original, and every other op the substitute
            inputs += [(name, substitution.of(x)) for name, x in inputs if substitution.of(x) is not x]
        edges = _edges(inputs)
        gradients: dict[str, Tensor] = {}
        try:
            if seed is not None:
                for offset, generator in enumerate(self._snapshot.generators):
                    generator.manual_seed(seed << 16 | offset)
            with around or contextlib.nullcontext():
                with substitution or contextlib.nullcontext():
                    result = run(*self.args, **self.kwargs)
                parts = self._gradients(result, edges) if self.backward else ()
            for (name, x), part in zip(inputs, parts):
                name, part = f"gradient of {name}", _copy(torch.zeros_like(x) if part is None else part)
                gradients[name] = gradients[name] + part if name in gradients else part
            outputs = {
                path: _copy(value)
                for path, value, _ in reach({"output": result})
                if isinstance(value, Tensor | int | float | complex | str)
            }
            untouched = {}
            for name, tensor in self.state().items():
                if substitution and substitution.of(tensor) is not tensor:
                    outputs[name] = substitution.of(tensor).detach()
                elif self._snapshot.is_unchanged(tensor):
                    untouched[name] = tensor
                else:
                    outputs[name] = _copy(tensor)
                used = substitution.of(tensor) if substitution else tensor
                if used.is_leaf and used.grad is not None:  # the program's own backward may have left it
                    if self._snapshot.is_unchanged(used.grad):
                        untouched[f"{name}.grad"] = used.grad
                    else:
                        gradients[f"{name}.grad"] = _copy(used.grad)
            return Observation(outputs, gradients, untouched, self._snapshot.drew_random_numbers())
        finally:
            self.reset()

    def _gradients(self, result: Any, inputs: list[GradientEdge]) -> tuple[Tensor | None, ...]:
        found = [result] if type(result) is Tensor else (item.value for item in reach({"": result}))
        outputs = [x for x in found if isinstance(x, Tensor) and x.requires_grad]
        if not outputs or not inputs:
            raise ValueError("backward=True, but no output depends on a tensor that requires a gradient")
        if not self._cotangents:
            # Random ones: with ones, a softmax or a norm has a gradient of zero, right or wrong.
            generator = torch.Generator(outputs[0].device).manual_seed(0)
            draw = lambda x: torch.randn(x.shape, generator=generator, device=generator.device)
            self._cotangents = [torch.empty_like(x).copy_(draw(x)) for x in outputs]
        return torch.autograd.grad(outputs, inputs, self._cotangents, allow_unused=True)


class _Watch(TorchFunctionMode):
    """Adds to a snapshot each tensor that an op uses and that no op made, and notices a backward pass."""

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot, self._made = snapshot, WeakIdKeyDictionary()
        self.saw_backward = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_backward |= func in _BACKWARDS
        for value in () if inside_func_transform() else tree_leaves((args, kwargs)):
            if isinstance(value, Tensor) and value not in self._made and value.is_leaf:
                self._snapshot.add(value)
        result = func(*args, **(kwargs or {}))
        self._made.update({value: True for value in tree_leaves(result) if isinstance(value, Tensor)})
        return result


def _edges(inputs: list[tuple[str, Tensor]]) -> list[GradientEdge]:
    """Taken before a call, which may write to an input and so give it another place in the graph."""
    return [get_gradient_edge(x) for _, x in inputs]


def _copy(value: Any) -> Any:
    """A dense row-major copy: a later call may overwrite the original."""
    if not isinstance(value, Tensor):
        return value
    value = value.detach()
    if value.is_nested:
        value = torch.cat([part.flatten() for part in value.unbind()])
    value = value.dequantize() if value.is_quantized else value.to_dense()
    return value.clone(memory_format=torch.contiguous_format)
