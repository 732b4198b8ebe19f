"""Each operation as plain torch code: the one form that is run in eager, traced by Dynamo, and compiled."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from fxfuse._compat.modes import any_autocast, is_static
from fxfuse.frontend.contraction import strategies
from fxfuse.frontend.contraction.chain import Chain, opened
from fxfuse.frontend.contraction.operation import Mode, Operation, category, widened
from fxfuse.ir.dtypes import HALVES
from fxfuse.ir.hardware import DEFAULT_HARDWARE

Factors = Sequence[Any]  # one for each term; None leaves it as it is
Recipe = Callable[[Sequence[Tensor], Factors], Tensor]
# The factors are all 1, any numbers, numbers of which the addend's is 0, or values that BLAS can't take.
Form = Literal["ones", "numbers", "no addend", "tensors"]
_COMBINE: dict[str, Any] = {"add": torch.add, "mul": torch.mul, "min": torch.minimum, "max": torch.maximum}
_FACTORS = ("alpha", "beta", "gamma")
_NUMBERS = (bool, int, float, complex)
_UNDERFLOW = 2.0**-150  # half of the least float32


def read_factors(operation: Operation, given: Factors, kernels: bool | None) -> tuple[Form, list[Any]]:
    """Checks the factors, and gives them as numbers of the kind that is computed in."""
    kind, factors = category(operation.compute_dtype), []
    form: Form = "ones"
    terms = operation.terms()
    for position, (name, factor) in enumerate(zip(_FACTORS, given)):
        if isinstance(factor, Tensor):
            if factor.ndim or category(factor.dtype) > kind:
                raise ValueError(f"{name} must be a scalar that {operation.compute_dtype} can hold")
            form = "tensors"
        elif type(factor) is float and kind >= 2 and not is_static(factor):
            form = "tensors"  # as an argument of addmm, each value would make Dynamo compile again
        elif (factor := _number(name, factor, operation.compute_dtype)) == 1:
            factor = None
        elif form != "tensors":
            form = _form_with(operation, name, factor, kernels)
        if position < terms:
            factors.append(factor)
        elif factor is not None:
            raise ValueError(f"{name} is given, but not the operand that it scales")
    return form, factors


def _form_with(operation: Operation, name: str, number: Any, kernels: bool | None) -> Form:
    """BLAS doesn't read an operand whose factor is 0. That is wanted for the addend, and for no other."""
    dtype = widened(operation.compute_dtype)
    rounds_to_zero = dtype in (torch.float32, torch.complex64) and abs(number) <= _UNDERFLOW
    if number != 0 and not rounds_to_zero:
        return "numbers"
    if name == "beta" and operation.addend:
        return "no addend"
    if operation.kind != "contract" or category(dtype) < 2:
        return "numbers"
    pair = [opened(each) for each in operation.operands]
    return "tensors" if _way(operation, pair, _kept_modes(operation), kernels) == "matmul" else "numbers"


def _number(name: str, factor: Any, dtype: torch.dtype) -> Any:
    if type(factor) not in _NUMBERS:
        factor = factor.item() if hasattr(factor, "item") else factor  # numpy's scalars
        if not isinstance(factor, _NUMBERS):
            raise TypeError(f"{name} must be a number or a 0-d tensor, not {type(factor).__name__}")
    kind = category(dtype)
    if kind == 3 or (kind == 2 and not isinstance(factor, complex)):
        return factor if isinstance(factor, complex) else float(factor)
    least, most = (torch.iinfo(dtype).min, torch.iinfo(dtype).max) if kind == 1 else (0, 1)
    if isinstance(factor, complex) or not least <= factor <= most or factor != int(factor):
        raise ValueError(f"{name}={factor} is not a value of {dtype}: set compute_dtype or out_dtype")
    return int(factor)


def make_recipe(operation: Operation, form: Form, kernels: bool) -> Recipe:
    """For any tensors with the operation's layouts. `kernels` says whether its ops will be fused."""
    recipe = one_recipe(operation, form, kernels, broadcasts=True)
    if operation.kind != "contract" or operation.out_dtype not in HALVES:
        return recipe
    for_gradients = one_recipe(operation, form, kernels, broadcasts=False)

    def either(tensors: Sequence[Tensor], factors: Factors) -> Tensor:
        broadcasts = strategies.may_broadcast(tensors, operation.out_dtype)
        return (recipe if broadcasts else for_gradients)(tensors, factors)

    return either


def one_recipe(operation: Operation, form: Form, kernels: bool | None, broadcasts: bool) -> Recipe:
    """For tensors of which `strategies.may_broadcast` is known. Under Dynamo, `kernels` is not."""
    chains = [opened(each) for each in operation.inputs()]
    out = _kept_modes(operation)
    shape = [operation.extents[mode] for mode in operation.out]
    if operation.kind == "elementwise":
        body, after = _elementwise(operation, form, chains, out)
    elif operation.kind == "contract":
        body, after = _contraction(operation, form, chains, out, kernels, broadcasts)
    else:
        body, after = _reduction(operation, form, chains, out, kernels)
    borrowed = operation.kind in ("reduce", "permute") and len(chains) == 1 and chains[0].strides is not None
    if operation.compute_dtype == torch.bool:
        after.cast(torch.bool)
    after.pack(operation.out, shape, operation.out_dtype, borrowed)

    def recipe(tensors: Sequence[Tensor], factors: Factors) -> Tensor:
        return after.run(body(tensors, factors))

    return recipe


def _kept_modes(operation: Operation) -> list[Mode]:
    return [mode for mode in operation.out if operation.extents[mode] != 1]


def in_own_dtypes(device: torch.device, function: Callable[..., Any], *args: Any) -> Any:
    """Call it out of the reach of autocast."""
    if not any_autocast() or device.type == "meta":
        return function(*args)
    with torch.autocast(device.type, enabled=False):
        return function(*args)


def _working_dtype(operation: Operation, rounds_once: bool) -> torch.dtype:
    """One op on half precision computes in float32 by itself, and needs no widened copies."""
    out = operation.out_dtype
    alike = all(each.dtype == out for each in operation.inputs())
    native = rounds_once and alike and out in HALVES and operation.compute_dtype == torch.float32
    return out if native else operation.compute_dtype


def _scaled(x: Tensor, factor: Any) -> Tensor:
    return x if factor is None else x * factor


def _elementwise(op: Operation, form: Form, chains: list[Chain], out: list[Mode]) -> tuple[Recipe, Chain]:
    dtype = _working_dtype(op, form == "ones" and len(chains) == 2)
    for chain in chains:
        chain.cast(dtype)
        chain.align(out)
    combines = [_COMBINE[name] for name in op.ops]

    def body(tensors: Sequence[Tensor], factors: Factors) -> Tensor:
        result = _scaled(chains[0].run(tensors[0]), factors[0])
        for at, combine in enumerate(combines):
            result = combine(result, _scaled(chains[at + 1].run(tensors[at + 1]), factors[at + 1]))
        return result

    return body, _after(form, out, dtype)


def _reduction(
    op: Operation, form: Form, chains: list[Chain], out: list[Mode], kernels: bool | None
) -> tuple[Recipe, Chain]:
    chain, (name,) = chains[0], op.ops or ("add",)
    reduced = [mode for mode in chain.modes if mode not in out]
    alone = form == "ones" and op.addend is None
    # A copy keeps every bit, also of the dtypes that torch has no arithmetic for.
    if not (alone and not reduced and chain.dtype == op.out_dtype and _is_lossless(op)):
        # A CPU shares a sum to one number among its threads, and rounds each one's part.
        in_parts = name == "add" and not out and op.device.type == "cpu"
        chain.cast(_working_dtype(op, alone and name != "mul" and not in_parts))
    if name in ("min", "max") and any(op.extents[mode] == 0 for mode in reduced):
        chain.reduce("add", reduced)
        chain.then(torch.add, _identity(name, op.out_dtype))
        chain.then(lambda x, dtype: x.to(dtype), op.out_dtype)
        chain.dtype = op.out_dtype
    else:
        chain.reduce(name, reduced, one_pass=kernels is not False)
    return _with_addend(op, form, lambda tensors: tensors[0], chain, chains[1:], out)


def _is_lossless(op: Operation) -> bool:
    compute, out = op.compute_dtype, op.out_dtype
    return compute == out or (category(compute) >= category(out) and compute.itemsize > out.itemsize)


def _identity(name: str, dtype: torch.dtype) -> Any:
    """What min or max gives for no elements."""
    if category(dtype) == 1:
        return torch.iinfo(dtype).max if name == "min" else torch.iinfo(dtype).min
    return name == "min" if dtype == torch.bool else math.inf if name == "min" else -math.inf


def _contraction(
    op: Operation, form: Form, chains: list[Chain], out: list[Mode], kernels: bool | None, broadcasts: bool
) -> tuple[Recipe, Chain]:
    pair, addends, extents = chains[:2], chains[2:], op.extents
    way = _way(op, pair, out, kernels)
    one_sided = [strategies.one_sided(chain, pair, out) for chain in pair]
    whole = way == "matmul" and form != "tensors"  # BLAS takes the factors and the addend too
    one_op = form == "ones" and not addends and not (way == "fused" and strategies.summed_modes(pair, out))
    dtype = _working_dtype(op, (whole or one_op) and not any(one_sided))
    # BLAS has no booleans, but a sum of 0s and 1s in float32 is 0 only if they all are.
    dtype = torch.float32 if dtype == torch.bool and way != "fused" else dtype
    for chain, own in zip(pair, one_sided):
        chain.cast(dtype)
        # A kernel places these sums itself. einsum would make those of integers int64.
        if way == "matmul" or kernels is False or category(dtype) < 2:
            chain.reduce("add", own)
    if whole:
        for chain in addends:
            chain.cast(dtype)
            if form == "no addend":  # BLAS ignores it, but its gradient would be 0 times the result's
                chain.then(lambda c: _ignored(c) if c.requires_grad and torch.is_grad_enabled() else c)
        addend = addends[0] if addends else None
        gemm, after = strategies.matmul(pair[0], pair[1], addend, out, extents, broadcasts)
        return lambda tensors, factors: gemm(tensors, *factors), after
    if way == "matmul":
        product, after = strategies.matmul(pair[0], pair[1], None, out, extents, broadcasts)
    elif way == "fused":
        product, after = strategies.fused(pair, out, extents, DEFAULT_HARDWARE)
    else:
        product, after = strategies.by_einsum(pair, out)
    return _with_addend(op, form, product, after, addends, out)


def _way(op: Operation, pair: list[Chain], out: list[Mode], kernels: bool | None) -> str:
    on_cpu = op.device.type == "cpu"
    if any(size == 0 for size in op.extents.values()) or (category(op.compute_dtype) == 1 and not on_cpu):
        return "fused"  # cuBLAS has no product of integers
    if not strategies.is_memory_bound(pair, out, op.extents, DEFAULT_HARDWARE):
        return "matmul"
    if kernels or not (on_cpu or op.compute_dtype.is_complex):
        return "fused"
    # With no kernel, the products would be written to memory before they were summed.
    if kernels is False:
        by_blas = "matmul" if out else "einsum"  # which calls `dot`, several times as fast as `mm` here
        return by_blas if strategies.summed_modes(pair, out) else "fused"
    # Dynamo's graph may or may not get kernels, and fxfuse's rule for einsum knows which.
    return "einsum" if any(mode not in out for chain in pair for mode in chain.modes) else "fused"


def _with_addend(
    op: Operation, form: Form, start: strategies.Product, chain: Chain, addends: list[Chain], out: list[Mode]
) -> tuple[Recipe, Chain]:
    """`alpha * result + beta * addend`."""
    chain.align(out)
    for addend in addends:
        addend.cast(chain.dtype)
        addend.align(out)

    def body(tensors: Sequence[Tensor], factors: Factors) -> Tensor:
        result = _scaled(chain.run(start(tensors)), factors[0])
        if not addends:
            return result
        c, beta = addends[0].run(tensors[-1]), factors[1]
        # As in BLAS, a beta of 0 keeps out the addend's NaNs. Its gradient is still zeros.
        if form == "no addend":
            c = _ignored(c)
        elif form == "tensors" and beta is not None:
            is_zero = c.new_ones((), dtype=widened(c.dtype)) * beta == 0
            c = torch.where(is_zero, c.detach().masked_fill(~c.isfinite(), 0), c)  # beta's gradient needs c
        return result + _scaled(c, beta)

    return body, _after(form, out, chain.dtype)


def _ignored(c: Tensor) -> Tensor:
    return c.masked_fill(c.new_ones((), dtype=torch.bool), 0)


def _after(form: Form, out: list[Mode], dtype: torch.dtype) -> Chain:
    after = Chain(out, dtype)
    if form != "ones":  # a factor promotes a boolean or 0-d result
        after.then(lambda x: x.to(dtype=dtype))
    return after
