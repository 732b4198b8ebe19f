"""An operation that has been validated and compiled for tensors of given layouts."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling

from fxfuse._compat.modes import is_intercepted
from fxfuse.frontend.contraction.operation import (
    Descriptor,
    Modes,
    NamedOperand,
    Operation,
    Request,
    check_tensor,
    common_device,
    packed_strides,
    validate,
)
from fxfuse.frontend.contraction.strategies import may_broadcast
from fxfuse.ir.backend import NO_KERNELS, WORTH_A_KERNEL, Backend
from fxfuse.ir.dtypes import DTYPES
from fxfuse.modes.recipe import Factors, Form, Recipe, in_own_dtypes, make_recipe, one_recipe, read_factors
from fxfuse.options import Options

if TYPE_CHECKING:
    from fxfuse.modes.compiled import CompiledOperation

Dtype = torch.dtype | None
Settings = Mapping[str, Any] | Options | None
FEWEST_COMPILED = 1 << 16  # elements, on the CPU: a smaller call can't repay the 50 ms of a build
_ONE = 1  # the default factor, which `is` tells from any other at no cost


class Plan:
    """Make one with `Plan.contract` and its kin, and call it: `plan(a, b, alpha=2.0)`."""

    def __init__(self, request: Request, descriptors: Sequence[Descriptor], options: Settings = None) -> None:
        for name, each in zip(request.names(), descriptors):
            if not isinstance(each, Descriptor):
                raise TypeError(f"operand {name} of a plan must be a Descriptor, not {type(each).__name__}")
        # A tensor knows which device "cuda" stands for.
        device = common_device(request.names(), [torch.empty(0, device=x.device).device for x in descriptors])
        self._operation = operation = validate(request, descriptors, device)
        self._inputs = operation.inputs()
        self._layouts = [(x.shape, x.strides, x.dtype, device, torch.strided) for x in self._inputs]
        self._ones = [None] * operation.terms()
        self._recipes: dict[Form, Recipe] = {}
        self._programs: dict[Form, CompiledOperation] = {}
        self._backend: Backend | None = None
        self._description = (request, tuple(descriptors), options)
        if not is_dynamo_compiling():
            self._options = Options.parse(options)
            self._backend = _backend(operation, self._options)

    @staticmethod
    def contract(
        a: Descriptor,
        b: Descriptor,
        out_modes: Modes,
        *,
        c: Descriptor | None = None,
        compute_dtype: Dtype = None,
        out_dtype: Dtype = None,
        options: Settings = None,
    ) -> Plan:
        request = Request("contract", out_modes, (), compute_dtype, out_dtype)
        return _ready(request, (a, b) if c is None else (a, b, c), options)

    @staticmethod
    def reduce(
        x: Descriptor,
        out_modes: Modes,
        op: str = "sum",
        *,
        c: Descriptor | None = None,
        compute_dtype: Dtype = None,
        out_dtype: Dtype = None,
        options: Settings = None,
    ) -> Plan:
        request = Request("reduce", out_modes, (op,), compute_dtype, out_dtype)
        return _ready(request, (x,) if c is None else (x, c), options)

    @staticmethod
    def permute(
        x: Descriptor,
        axes: Sequence[int],
        *,
        compute_dtype: Dtype = None,
        out_dtype: Dtype = None,
        options: Settings = None,
    ) -> Plan:
        return _ready(Request("permute", axes, (), compute_dtype, out_dtype), (x,), options)

    @staticmethod
    def elementwise_binary(
        a: Descriptor,
        b: Descriptor,
        out_modes: Modes,
        op: str = "add",
        *,
        compute_dtype: Dtype = None,
        out_dtype: Dtype = None,
        options: Settings = None,
    ) -> Plan:
        return _ready(Request("elementwise", out_modes, (op,), compute_dtype, out_dtype), (a, b), options)

    @staticmethod
    def elementwise_trinary(
        a: Descriptor,
        b: Descriptor,
        c: Descriptor,
        out_modes: Modes,
        op_ab: str = "add",
        op_abc: str = "add",
        *,
        compute_dtype: Dtype = None,
        out_dtype: Dtype = None,
        options: Settings = None,
    ) -> Plan:
        request = Request("elementwise", out_modes, (op_ab, op_abc), compute_dtype, out_dtype)
        return _ready(request, (a, b, c), options)

    @property
    def output(self) -> Descriptor:
        op = self._operation
        shape = tuple([op.extents[mode] for mode in op.out])
        return Descriptor(shape, packed_strides(shape), op.out_dtype, op.out, op.device)

    def __reduce__(self) -> tuple[Any, ...]:
        """Machine code can't be pickled, so a copy is planned again, for the machine that loads it."""
        return _ready, self._description

    def __repr__(self) -> str:
        terms = [f"{x.name}: {dict(zip(x.modes, x.shape))} {x.dtype}" for x in self._inputs]
        op = self._operation
        return f"<Plan {' '.join([op.kind, *op.ops])}({', '.join(terms)}) -> {op.out} {op.out_dtype}>"

    def __call__(self, *tensors: Tensor, alpha: Any = 1, beta: Any = 1, gamma: Any = 1) -> Tensor:
        """The tensors are in the order of the descriptors, with the addend `c` last."""
        if is_dynamo_compiling():
            self._check(tensors)
            return traced(self._operation, tensors, (alpha, beta, gamma))
        try:
            matches = [(x.shape, x.stride(), x.dtype, x.device, x.layout) for x in tensors] == self._layouts
        except (AttributeError, RuntimeError):
            matches = False
        if not matches:
            self._check(tensors)
        return self._run(tensors, alpha, beta, gamma)

    def _run(self, tensors: Sequence[Tensor], alpha: Any, beta: Any, gamma: Any) -> Tensor:
        form: Form
        kernels = self._backend is not None and not is_intercepted()
        if alpha is beta is gamma is _ONE:
            form, factors = "ones", self._ones
        else:
            form, factors = read_factors(self._operation, (alpha, beta, gamma), kernels)
        if not kernels or form == "tensors":
            run = self._recipes.get(form) or self._recipe(form)
        else:
            run = (self._programs.get(form) or self._program(form)).run
        return in_own_dtypes(self._operation.device, run, tensors, factors)

    def _recipe(self, form: Form) -> Recipe:
        return self._recipes.setdefault(form, make_recipe(self._operation, form, kernels=False))

    def _program(self, form: Form) -> CompiledOperation:
        # The compiler takes seconds to import, and small CPU tensors need none.
        from fxfuse.modes.compiled import CompiledOperation

        assert self._backend is not None
        compiled = CompiledOperation(self._operation, form, self._backend, self._options)
        return self._programs.setdefault(form, compiled)

    def _check(self, tensors: Sequence[Tensor]) -> None:
        if len(tensors) != len(self._inputs):
            names = ", ".join([x.name for x in self._inputs])
            raise ValueError(f"the plan takes {len(self._inputs)} tensors ({names}), not {len(tensors)}")
        for operand, tensor in zip(self._inputs, tensors):
            check_tensor(operand.name, tensor)
            if difference := _difference(operand, self._operation.device, tensor):
                raise ValueError(f"operand {operand.name} does not match the plan: {difference}")


def traced(operation: Operation, tensors: Sequence[Tensor], given: Factors) -> Tensor:
    """Inside torch.compile the ops go into the caller's graph, marked as worth a kernel however few."""
    form, factors = read_factors(operation, given, None)
    recipe = one_recipe(operation, form, None, may_broadcast(tensors, operation.out_dtype))
    with fx.traceback.annotate({WORTH_A_KERNEL: True}):
        return in_own_dtypes(operation.device, recipe, tensors, factors)


def _ready(request: Request, descriptors: Sequence[Descriptor], options: Settings) -> Plan:
    """A plan with a program for every kind of factor, so that no call will trace."""
    plan = Plan(request, descriptors, options)
    operation = plan._operation
    forms: list[Form] = ["ones", "numbers", "no addend"]
    wanted = tuple([each.requires_grad and each.dtype.is_floating_point for each in descriptors])
    for form in forms[: 3 if operation.addend else 2] if plan._backend else ():
        program = plan._program(form)
        if any(wanted) and operation.out_dtype.is_floating_point:
            program.gradient(wanted)
    return plan


def _backend(operation: Operation, options: Options) -> Backend | None:
    """None where there would be no kernel to generate."""
    kind = operation.device.type
    is_worth_compiling = options.interpret or math.prod(operation.extents.values()) >= FEWEST_COMPILED
    if not (is_worth_compiling if kind == "cpu" else kind == "cuda" and torch.cuda.is_available()):
        return None
    from fxfuse.backends.choice import backend_for

    dtypes = {operation.compute_dtype, operation.out_dtype, *(x.dtype for x in operation.inputs())}
    fusible = dtypes <= set(DTYPES) and all(operation.extents.values())
    chosen = backend_for([operation.device], options) if fusible else NO_KERNELS
    return chosen if chosen.generates_kernels else None


def _difference(operand: NamedOperand, device: torch.device, tensor: Tensor) -> str | None:
    if tensor.ndim != len(operand.modes):
        return f"it has rank {tensor.ndim}, for the modes {operand.modes}"
    for mode, size, planned in zip(operand.modes, tensor.shape, operand.shape):
        if size != planned:
            return f"mode {mode!r} has extent {size}, not {planned}"
    for mode, size, stride, planned in zip(operand.modes, tensor.shape, tensor.stride(), operand.strides):
        if stride != planned and size > 1 and tensor.numel() > 0:  # else no address depends on it
            return f"mode {mode!r} has stride {stride}, not {planned}"
    if tensor.dtype != operand.dtype:
        return f"it is {tensor.dtype}, not {operand.dtype}"
    return f"it is on {tensor.device}, not {device}" if tensor.device != device else None
