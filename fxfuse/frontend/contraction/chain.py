"""The torch calls that take one tensor from its modes to others: worked out once, and run many times."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse.frontend.contraction.operation import Mode, NamedOperand


class Chain:
    """Each method adds a call, unless it would do nothing. `modes` and `dtype` describe the result so far."""

    def __init__(self, modes: Sequence[Mode], dtype: torch.dtype) -> None:
        self.modes, self.dtype = list(modes), dtype
        self.strides: dict[Mode, int] | None = None  # known while it is only a view of an operand
        self.steps: list[Callable[[Tensor], Tensor]] = []

    def run(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step(x)
        return x

    def then(self, function: Callable[..., Tensor], *args: Any) -> None:
        self.steps.append(lambda x: function(x, *args))

    def cast(self, dtype: torch.dtype) -> None:
        if dtype != self.dtype:
            self.steps.append(lambda x: x.to(dtype=dtype))
            self.dtype = dtype

    def align(self, order: Sequence[Mode]) -> None:
        """Ready to broadcast against a tensor that has these modes."""
        axes = [self.modes.index(mode) for mode in order if mode in self.modes]
        if axes != list(range(len(axes))):
            self.then(torch.permute, axes)
        present = [mode in self.modes for mode in order]
        self.modes = list(order[present.index(True) :]) if axes else []
        for dim, found in enumerate(present[len(order) - len(self.modes) :]):
            if not found:
                self.then(torch.unsqueeze, dim)

    def expand(self, order: Sequence[Mode], extents: Mapping[Mode, int]) -> None:
        missing = len(self.modes) < len(order)
        self.align(order)
        if missing:
            shape = [extents[mode] for mode in order]
            self.steps.append(lambda x: x.expand(shape))
        self.modes = list(order)

    def reduce(self, op: str, modes: Sequence[Mode], one_pass: bool = True) -> None:
        dims, dtype = [dim for dim, mode in enumerate(self.modes) if mode in modes], self.dtype
        if not dims:
            return
        kept = [mode for mode in self.modes if mode not in modes]
        if op == "add":  # without `dtype`, integers would come back as int64
            self.steps.append(lambda x: x.sum(dims, dtype=dtype))
        elif op != "mul":
            self.then(torch.amax if op == "max" else torch.amin, dims)
        else:  # torch.prod takes one dimension
            if one_pass and len(dims) > 1:
                self.align(kept + [self.modes[dim] for dim in dims])
                self.then(torch.flatten, len(kept))
                dims = [len(kept)]
            for dim in dims[::-1]:
                self.then(lambda x, at: x.prod(at, dtype=dtype), dim)
        self.modes, self.strides = kept, None

    def pack(self, out: Sequence[Mode], shape: Sequence[int], dtype: torch.dtype, borrowed: bool) -> None:
        """End in a row-major tensor of its own, with the modes of extent 1 put back."""
        self.align([mode for mode in out if mode in self.modes])
        # `contiguous` leaves an empty tensor's strides as they are.
        copies = borrowed or dtype != self.dtype or any(size == 0 for size in shape)
        if not copies:
            self.steps.append(lambda x: x.contiguous())
        if len(self.modes) < len(out):
            self.steps.append(lambda x: x.view(shape))
        if copies:
            self.steps.append(lambda x: x.to(dtype=dtype, copy=True, memory_format=torch.contiguous_format))
        self.modes, self.dtype = list(out), dtype


def opened(operand: NamedOperand) -> Chain:
    """The operand with no mode of extent 1, whose stride says nothing, and with its diagonals taken."""
    ones = [dim for dim, size in enumerate(operand.shape) if size == 1]
    chain = Chain([mode for dim, mode in enumerate(operand.modes) if dim not in ones], operand.dtype)
    if ones:
        chain.then(torch.squeeze, ones)
    chain.strides = {mode: 0 for mode in chain.modes}
    for dim, (mode, stride) in enumerate(zip(operand.modes, operand.strides)):
        if dim not in ones:
            chain.strides[mode] = chain.strides[mode] + stride
    for mode in chain.strides:
        while chain.modes.count(mode) > 1:
            pair = [dim for dim, each in enumerate(chain.modes) if each == mode][:2]
            chain.then(torch.diagonal, 0, *pair)
            chain.modes = [each for dim, each in enumerate(chain.modes) if dim not in pair] + [mode]
    return chain
