"""The cheapest way to call an ATen op from Python, and its forms that write to a given tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

from fxfuse._compat.aten import is_aten, is_random, name_of
from fxfuse._compat.storage import Watch, real_tensors, tree_leaves

aten = torch.ops.aten
MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
# It shares storage, unknown to autograd.
view: Callable[..., torch.Tensor] = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
is_zero_tensor = torch.Tensor._is_zerotensor  # it has no memory, as the gradient of `sgn` doesn't


def is_lazy(name: str) -> str:
    """Python for whether a tensor's values differ from what is in its memory, if it has any."""
    return f"{name}.is_neg() or {name}._is_zerotensor()"


def is_elementwise(op: Any) -> bool:
    is_pointwise = is_aten(op) and torch.Tag.pointwise in op.tags
    return is_pointwise and not is_random(op) and op is not aten.clone.default


def _inputs(op: OpOverload) -> list[tuple[str, str]]:
    return [(argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out]


def _sibling(op: OpOverload, name: str, outputs: int) -> OpOverload | None:
    """A hand-written overload with the same inputs. A generated one would compute and then copy."""
    packet = getattr(aten, name, None)
    for form in (getattr(packet, overload) for overload in packet.overloads()) if packet else ():
        added = len(form._schema.arguments) - len(op._schema.arguments)
        fits = _inputs(form) == _inputs(op) and added == outputs
        if fits and form._schema.is_mutable and torch.Tag.generated not in form.tags:
            return form
    return None


@functools.cache
def in_place_form(op: OpOverload) -> OpOverload | None:
    return _sibling(op, f"{name_of(op)}_", outputs=0)


@functools.cache
def out_form(op: Any) -> OpOverload | None:
    return _sibling(op, name_of(op), outputs=1) if is_elementwise(op) or op in MATMULS else None


def out_name(form: OpOverload) -> str | None:
    """The keyword for the destination, unless the form works in place."""
    return next((argument.name for argument in form._schema.arguments if argument.is_out), None)


class _Dispatched(Exception):
    pass


def _stop(op: Any, args: Any, kwargs: Any) -> None:
    raise _Dispatched(op, [id(x) if isinstance(x, torch.Tensor) else x for x in tree_leaves((args, kwargs))])


def cheapest(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """`torch.mul` takes half the time of `torch.ops.aten.mul.Tensor`, but picks an overload by itself.

    So it is used only if, on arguments like these, it dispatches just what the op does.
    """
    if not is_aten(op):
        return op

    def dispatched(function: Any) -> Any:
        try:
            with real_tensors(), torch.no_grad(), Watch(_stop):
                function(*args, **kwargs)
        except _Dispatched as seen:
            return seen.args
        except Exception:
            return None

    owners = (torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase)
    wanted = dispatched(op)
    candidates = (getattr(owner, name_of(op), None) for owner in owners if wanted and wanted[0] is op)
    return next((function for function in candidates if function and dispatched(function) == wanted), op._op)
