"""CUDA's dropout in two ops: one takes its place in the random stream, and a pure one gives the mask."""

import bisect
import operator
from typing import Any

import torch
from torch import Tensor

from fxfuse._compat import generator
from fxfuse.ir.buffers import Buffer, Value, View
from fxfuse.ir.expr import Expr, apply, const, host
from fxfuse.ir.index import ZERO, affine, quot
from fxfuse.ir.philox import WORDS, philox
from fxfuse.ir.sizes import Size
from fxfuse.ir.steps import Call
from fxfuse.lower.table import Builder, Index, lowering

_library = torch.library.Library("fxfuse", "FRAGMENT")
_library.define(
    "philox_key(SymInt elements, int threads, *, Device device) -> Tensor",
    tags=[torch.Tag.nondeterministic_seeded],
)
_library.define(
    "philox_mask(Tensor key, SymInt[] size, SymInt[] stride, int width, int threads, int below) -> Tensor"
)
PHILOX_KEY, PHILOX_MASK = torch.ops.fxfuse.philox_key.default, torch.ops.fxfuse.philox_mask.default
VECTOR_BYTES = 16  # that a thread of eager's kernel takes at a time, if the address and the size allow


def threshold_and_scale(p: float) -> tuple[int, float]:
    """Eager keeps an element whose bits are below the first, and multiplies it by the second."""
    single = lambda x: const(x, torch.float32).attr
    chance = single(1 - p)
    uniform = lambda bits: single(single(bits) * 2**-32 + 2**-33)  # as curand_uniform4 converts them
    return bisect.bisect_left(range(2**32), chance, key=uniform), single(1 / chance)


def reserve(elements: int, threads: int, device: torch.device) -> generator.State:
    return generator.reserve(-(-elements // (threads * WORDS)) * WORDS, device)


def key_from(seed: Tensor, offset: Tensor, more_seed: int, more_offset: int) -> Tensor:
    return torch.cat([seed + more_seed, offset + more_offset])


@torch.library.impl(_library, "philox_key", "CompositeExplicitAutograd")
def _key(elements: int, threads: int, *, device: torch.device) -> Tensor:
    """The seed and the offset that eager's kernel would be launched with."""
    with torch.cuda.device(device):
        return key_from(*reserve(elements, threads, device))


@torch.library.impl(_library, "philox_mask", "CompositeExplicitAutograd")
def _mask(key: Tensor, size: list[int], stride: list[int], width: int, threads: int, below: int) -> Tensor:
    positions = torch.arange(torch.Size(size).numel(), device=key.device)
    group, word = positions // WORDS, positions % WORDS
    bits = philox(key[0], key[1], group, word, width // WORDS, threads, operator.floordiv)
    return (bits < below).as_strided(size, stride)


@torch.library.register_fake("fxfuse::philox_key", lib=_library)
def _fake_key(elements: int, threads: int, *, device: torch.device) -> Tensor:
    return torch.empty(2, dtype=torch.int64, device=device)


@torch.library.register_fake("fxfuse::philox_mask", lib=_library)
def _fake_mask(key: Tensor, size: list[int], stride: list[int], *_: Any) -> Tensor:
    return key.new_empty_strided(size, stride, dtype=torch.bool)


@lowering(PHILOX_KEY, recomputable=False)
def philox_key(b: Builder, elements: Size, threads: int, *, device: torch.device) -> None:
    """A call that launches nothing, and sums that the kernels which need the key then make themselves."""
    names = [f"{b.out.buffer.name}__{part}" for part in ("seed", "offset")]
    layout: dict[str, Any] = {"dtype": torch.int64, "device": device, "sizes": (1,), "strides": (1,)}
    tensors = [Buffer(name, source="call", **layout) for name in names]
    numbers = [Value(f"{name}_number") for name in names]
    passed = tuple((f"{name}_passed", number.name) for name, number in zip(names, numbers))
    arguments, results = (elements, threads, device), (*tensors, *numbers)
    b.kernels.append(Call(reserve, arguments, {}, results, b.origin, None, passed, ordered=True, ours=True))
    sums = [tensor.view()[[ZERO]] + host(name, torch.int64) for tensor, (name, _) in zip(tensors, passed)]
    b.out.buffer.traced_as = None  # `verify` must not draw again to check it
    b.emit(*((b.out, [affine(at)], value) for at, value in enumerate(sums)))


@lowering(PHILOX_MASK)
def philox_mask(b: Builder, key: View, size: Any, stride: Any, width: int, threads: int, below: int) -> None:
    def is_kept(index: Index) -> Expr:
        # Triton computes the quotient of an index once for neighbours, and so all that follows from it.
        position = b.out.address(index)
        group = quot(position, WORDS, b.out.numel).to(torch.int64)
        word = position.to(torch.int64) & (WORDS - 1)
        return apply("philox", key[[ZERO]], key[[affine(1)]], group, word, width // WORDS, threads) < below

    b.fill(b.out, is_kept)
