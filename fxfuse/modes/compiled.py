"""Traces a recipe and its gradient, and hands both to the compiler."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat import modes as compat
from fxfuse.compiler import Compiler
from fxfuse.frontend.contraction.operation import Operation
from fxfuse.ir.backend import Backend
from fxfuse.modes.recipe import Factors, Form, in_own_dtypes, make_recipe
from fxfuse.options import Options

aten = torch.ops.aten
_ORDINARY = (Tensor, torch.nn.Parameter)  # a subclass must see each op
_tracing = threading.Lock()  # fx patches globals while it traces


class CompiledOperation:
    """One form of an operation. Its arguments are the tensors, and then `factors` numbers."""

    def __init__(self, operation: Operation, form: Form, backend: Backend, options: Options) -> None:
        self.operation = operation
        self.factors = 0 if form == "ones" else operation.terms()
        self.compiler = Compiler(backend, dataclasses.replace(options, fusion_threshold=1))
        self.one: Any = 1.0 if operation.compute_dtype.is_floating_point else 1
        self.count = len(operation.inputs())
        self.recipe = make_recipe(operation, form, kernels=True)
        self.gradients: dict[tuple[bool, ...], Gradient] = {}
        self.forward = self.compiler.compile_aten(self.trace(self.apply, [False] * self.count), "forward")

    def run(self, tensors: Sequence[Tensor], factors: Factors) -> Tensor:
        arguments = [*tensors]
        needs_grad = False
        for x in tensors:
            if type(x) not in _ORDINARY or x.is_neg():
                return self.recipe(tensors, factors)
            needs_grad = needs_grad or x.requires_grad
        if self.factors:
            arguments += [self.one if factor is None else factor for factor in factors]
        if not (needs_grad and torch.is_grad_enabled()):
            return self.forward(arguments)[0]
        if self.operation.out_dtype.is_floating_point:
            gradient = self.gradient(tuple([x.requires_grad for x in tensors]))
            return _Differentiable.apply(self.forward, gradient, *arguments)
        with torch.no_grad():
            return self.forward(arguments)[0]

    def apply(self, *arguments: Any) -> tuple[Tensor]:
        tensors, factors = arguments[: self.count], arguments[self.count :]
        return (self.recipe(tensors, factors or [None] * self.operation.terms()),)

    def gradient(self, wanted: tuple[bool, ...]) -> Gradient:
        if wanted not in self.gradients:
            self.gradients[wanted] = Gradient(self, wanted)
        return self.gradients[wanted]

    def trace(self, function: Callable[..., Any], wanted: Sequence[bool]) -> fx.GraphModule:
        """If any gradient is wanted, the output's is one more argument."""
        op = self.operation
        with _tracing, compat.faking() as symbol, torch.set_grad_enabled(any(wanted)):
            arguments = [
                torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=op.device, requires_grad=needs)
                for x, needs in zip(op.inputs(), wanted)
            ]
            # torch's formulas have short cuts for 0 and 1, and these lead past them.
            arguments += [symbol(self.one * n) for n in (2, 3, 5)[: self.factors]]
            if any(wanted):
                shape = [op.extents[mode] for mode in op.out]
                arguments.append(torch.empty(shape, dtype=op.out_dtype, device=op.device))
            return compat.trace(function, arguments)


class Gradient:
    """The backward starts again from the operands, and is given only those that it reads."""

    def __init__(self, program: CompiledOperation, wanted: tuple[bool, ...]) -> None:
        def backward(*arguments: Any) -> tuple[Tensor, ...]:
            leaves = [x for x, needs in zip(arguments, wanted) if needs]
            return torch.autograd.grad(program.apply(*arguments[:-1]), leaves, arguments[-1])

        module = program.trace(backward, wanted)
        graph = module.graph
        # Autograd detaches what it saves, which would hide it from a second derivative.
        for node in graph.find_nodes(op="call_function", target=aten.detach.default):
            node.replace_all_uses_with(node.args[0])
        graph.eliminate_dead_code()
        arguments = graph.find_nodes(op="placeholder")
        self.wanted = wanted
        self.saved = [at for at, node in enumerate(arguments[: len(wanted)]) if node.users]
        for node in arguments[: len(wanted)]:
            if not node.users:
                graph.erase_node(node)
        module.recompile()
        self.in_eager = module.forward  # the source is generated, so compiling the graph leaves this alone
        self.compiled = program.compiler.compile_aten(module, "backward")


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Callable[[list[Any]], Any], gradient: Gradient, *arguments: Any) -> Tensor:
        ctx.gradient, ctx.factors = gradient, arguments[len(gradient.wanted) :]
        ctx.save_for_backward(*[arguments[at] for at in gradient.saved])
        return run(list(arguments))[0].detach()  # autograd forbids writing to a view that was made in here

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gradient, grad = ctx.gradient, grads[0].resolve_neg().contiguous()
        arguments = [*ctx.saved_tensors, *ctx.factors, grad]
        watched = torch.is_grad_enabled() or compat.is_intercepted() or compat.is_batched(grad)
        if watched or type(grad) is not Tensor:
            found = iter(in_own_dtypes(grad.device, gradient.in_eager, *arguments))
        else:
            found = iter(in_own_dtypes(grad.device, gradient.compiled, arguments))
        wanted = [next(found) if needs else None for needs in gradient.wanted]
        return None, None, *wanted, *[None] * len(ctx.factors)
