"""Calls of any elementwise op, made from its schema. So a new entry of the table is tested by being there."""

import math
from dataclasses import dataclass

import torch
from torch import fx
from torch._subclasses import FakeTensorMode

from fxfuse.backends.triton.backend import TritonBackend
from fxfuse.ir.dtypes import DTYPES
from fxfuse.ir.expr import host
from fxfuse.lower.elementwise import ELEMENTWISE, Context, Element, Unsupported

ALL_DTYPES = sorted(DTYPES, key=lambda dtype: (dtype.is_floating_point, dtype.itemsize, str(dtype)))
FLOATS = [dtype for dtype in ALL_DTYPES if dtype.is_floating_point]
SPECIALS = 16
SIZE = SPECIALS**3 + 1024  # a multiple of the CPU's vector width, as its last few elements may differ
NUMBERS = [0.7, 3, -2, 0.3, 2, 0.5, -0.5, -1, 0, 1, -0.0, 1e-3]
WILD_NUMBERS = [True, 300, -200, 1e5, 1e39, 2**40 + 1, math.inf, math.nan]
_CHOICES = {
    "rounding_mode": [None, "floor", "trunc"],
    "approximate": ["none", "tanh"],
    "decimals": [0, 2, -1],
}
_LEFT_OUT = ("layout", "pin_memory", "memory_format", "non_blocking")


def values(dtype, position=0, dividing=False):
    """Special values, of which three positions make every combination, and then random ones.

    For `dividing` no integer is zero, and no quotient overflows: CPU eager's fmod would give NaN.
    """
    generator = torch.Generator().manual_seed(position)
    random = torch.randn(SIZE - SPECIALS**3, generator=generator, dtype=torch.float64)
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        huge, tiny = (6e4, 1e-4) if dividing else (limits.max, limits.tiny / 4)
        extreme = [math.inf, -math.inf, math.nan, huge, tiny, -100]
        special = torch.tensor([0.0, -0.0, 1, -1, 0.5, -2.5, 3, -3, 0.7, 0.3, *extreme], dtype=torch.float64)
        random = random * 3
    else:
        limits = torch.iinfo(torch.uint8 if dtype == torch.bool else dtype)
        special = torch.tensor(
            [0, 1, -1, 2, -2, 3, 7, 8, -8, 31, 32, 63, 64, 100, limits.max, limits.min + 1]
        )
        random = (random * 40).long()
    picks = torch.arange(SPECIALS**3) // SPECIALS**position % SPECIALS
    both = torch.cat([special[picks], random])
    both = (both % 2 if dtype == torch.bool else both).to(dtype)
    return (
        torch.where(both == 0, torch.ones_like(both), both)
        if dividing and not dtype.is_floating_point
        else both
    )


@dataclass(frozen=True)
class Operand:
    dtype: torch.dtype
    position: int
    dividing: bool = False
    zero_d: bool = False

    def make(self, device):
        tensor = values(self.dtype, self.position, self.dividing)
        return (tensor[-1].clone() if self.zero_d else tensor).to(device)

    def __repr__(self):
        return f"{self.dtype}{'()' if self.zero_d else ''}"


@dataclass(frozen=True)
class Call:
    op: object
    args: tuple
    kwargs: tuple

    @property
    def operands(self):
        return [x for x in self.args if isinstance(x, Operand)]

    def apply(self, function, tensors):
        return function(
            *(tensors[x] if isinstance(x, Operand) else x for x in self.args), **dict(self.kwargs)
        )

    def eager(self, tensors):
        """Its result, or its error."""
        try:
            return self.apply(self.op, tensors)
        except (RuntimeError, TypeError, ValueError) as error:
            return error

    def refusal(self, dtype, device):
        """Why the table declines it, given the result's dtype."""
        elements = {
            x: Element(host(repr(x), x.dtype), "0-d" if x.zero_d else "tensor") for x in self.operands
        }
        context = Context(dtype, TritonBackend(torch.device(device), like_cuda=device != "cpu"))
        try:
            self.apply(lambda *args, **kwargs: ELEMENTWISE[self.op].lower(context, *args, **kwargs), elements)
        except Unsupported as reason:
            return str(reason)
        return None


class Tensors(dict):
    def __init__(self, device):
        self.device = device

    def __missing__(self, operand):
        return self.setdefault(operand, operand.make(self.device))


def draw(op, dtype, device, rng, numbers=NUMBERS, defaults=False, mixed=False):
    """A call on tensors of this dtype or, if `mixed`, of several dtypes and with Python numbers for some."""
    args, kwargs, position = [], {}, 0
    divides = op.overloadpacket.__name__ in ("floor_divide", "fmod", "remainder") or "mode" in str(op)
    for argument in op._schema.arguments:
        name, type = argument.name, str(argument.real_type)
        if name in _LEFT_OUT or (
            defaults and argument.has_default_value() and name not in ("min", "dtype", "device")
        ):
            continue
        if "Tensor" in type:
            own = (
                torch.bool
                if name in ("mask", "condition")
                else rng.choice(ALL_DTYPES)
                if mixed and position
                else dtype
            )
            zero_d = name == "value" or (mixed and position > 0 and rng.random() < 0.4)
            value, position = Operand(own, position, divides, zero_d), position + 1
            if mixed and name == "other" and op.overloadpacket.__name__ in ("add", "sub", "mul", "div"):
                value = rng.choice([value, rng.choice(numbers)])
        elif name in _CHOICES:
            value = rng.choice(_CHOICES[name])
        elif name in ("dtype", "device", "size"):
            value = {
                "dtype": rng.choice(ALL_DTYPES) if position else dtype,
                "device": device,
                "size": (SIZE,),
            }[name]
        elif type == "bool":
            value = rng.random() < 0.5
        else:
            value = (0.7 if dtype.is_floating_point else 3) if defaults else rng.choice(numbers)
            value = float(value) if "float" in type else value
        if argument.kwarg_only:
            kwargs[name] = value
        else:
            args.append(value)
    return Call(op, tuple(args), tuple(kwargs.items()))


def together(calls, tensors):
    """One function that makes all the calls, and its arguments."""
    graph = fx.Graph()
    operands = {x: None for call in calls for x in call.operands}
    nodes = {x: graph.placeholder(f"x{i}") for i, x in enumerate(operands)}
    graph.output(
        [
            call.apply(lambda *args, op=call.op, **kwargs: graph.call_function(op, args, kwargs), nodes)
            for call in calls
        ]
    )
    return fx.GraphModule(torch.nn.Module(), graph), [tensors[x] for x in operands]


def traced_dtype(call):
    """The dtype that tracing gives its result, or None if tracing already raises."""
    try:
        with FakeTensorMode():
            fakes = {x: torch.empty(() if x.zero_d else SIZE, dtype=x.dtype) for x in call.operands}
            return call.apply(call.op, fakes).dtype
    except Exception:
        return None
