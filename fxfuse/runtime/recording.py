"""One CUDA graph of a compiled function, with the copies that make a replay look like a call."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxfuse._compat.cuda_graphs import Watch, borrowed, capture, copy_all
from fxfuse.runtime.cuda import empty_strided, view

Boxed = Callable[[list[Any]], Sequence[Any]]
_READS_BACK = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Uncapturable(Exception):
    """A replay would not do what a call does."""


class Recording:
    """Arguments at the `staged` positions are copied in. The others must keep their addresses.

    Results are copied out, so nothing in the pool matters between replays, and the recording owns none of
    it. Recordings that never overlap in time can then share a pool, and need the memory of the largest.
    """

    def __init__(
        self, run: Boxed, args: list[Any], staged: list[int], pool: Any, side: torch.cuda.Stream
    ) -> None:
        def check(op: Any, operands: list[Any]) -> None:
            if op.namespace not in ("aten", "prims"):
                raise Uncapturable(f"{op} may have effects on the host")
            if _READS_BACK.intersection(op.tags) and _reads_back(op, operands):
                raise Uncapturable(f"{op} reads a value back to the host")
            for operand in operands:
                if isinstance(operand, torch.Tensor | torch.device) and not _is_on(operand, side.device):
                    raise Uncapturable(f"{op} uses a device other than {side.device}")
            if "as_strided" in op.name() and _address(operands[0]) in {_address(args[i]) for i in staged}:
                raise Uncapturable(f"{op} may reach outside the argument that is copied")

        args = list(args)
        with capture(pool, side) as self.graph:
            for i in staged:
                args[i] = empty_strided(tuple(args[i].shape), args[i].stride(), args[i].dtype)
            with Watch(check):
                results = run(list(args))
            self._plan(args, staged, results)

    def _plan(self, args: list[Any], staged: list[int], results: Sequence[Any]) -> None:
        # For each dtype: positions in the list of arguments, and tensors in the pool.
        self.inputs: dict[torch.dtype, list[tuple[int, torch.Tensor, Any]]] = defaultdict(list)
        for i in staged:
            if args[i].numel():
                flat = None if _is_dense(args[i]) else ((_extent(args[i]),), (1,), 0)
                self.inputs[args[i].dtype].append(
                    (i, borrowed(view(args[i], *flat) if flat else args[i]), flat)
                )
        # Each result is a view of an owner. The owners are the arguments, then a copy of each new storage.
        owners = list(args)
        place = {_address(x): i for i, x in enumerate(args) if isinstance(x, torch.Tensor)}
        same = {id(x): i for i, x in enumerate(args) if isinstance(x, torch.Tensor)}
        self.results: list[tuple[int | None, Any]] = []
        for result in results:
            if not isinstance(result, torch.Tensor):
                self.results.append((None, result))
                continue
            if id(result) not in same and _address(result) not in place:
                place[_address(result)] = len(owners)
                owners.append(whole := _whole_storage(result))
                same[id(whole)] = len(owners) - 1
            if id(result) in same:
                self.results.append((same[id(result)], None))
                continue
            owner = owners[i := place[_address(result)]]
            if owner.dtype != result.dtype:
                raise Uncapturable("a result shares its storage with a tensor of another dtype")
            self.results.append(
                (i, (tuple(result.shape), result.stride(), result.storage_offset() - owner.storage_offset()))
            )
        self.layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in owners[len(args) :]]
        self.outputs: dict[torch.dtype, list[tuple[int, torch.Tensor]]] = defaultdict(list)
        for i in range(len(args), len(owners)):
            if owners[i].numel():
                self.outputs[owners[i].dtype].append((i, borrowed(owners[i])))

    def replay(self, args: list[Any]) -> Sequence[Any]:
        owners = args + [empty_strided(*layout) for layout in self.layouts]
        for inputs in self.inputs.values():
            sources = [view(args[i], *flat) if flat else args[i] for i, _, flat in inputs]
            copy_all([target for _, target, _ in inputs], sources)
        self.graph.replay()
        for outputs in self.outputs.values():
            copy_all([owners[i] for i, _ in outputs], [source for _, source in outputs])
        return tuple(
            how if i is None else view(owners[i], *how) if how else owners[i] for i, how in self.results
        )


def check_values(values: Sequence[Any], device: torch.device, role: str) -> None:
    for value in values:
        if not isinstance(value, torch.Tensor):
            if not isinstance(value, int | float | None):
                raise Uncapturable(f"{role} is a {type(value).__name__}")
        elif value.device != device:
            raise Uncapturable(f"{role} is on {value.device}")
        elif (
            value.layout != torch.strided
            or value.is_nested
            or value.is_quantized
            or value.is_conj()
            or value.is_neg()
        ):
            raise Uncapturable(f"{role} is not a plain strided tensor")


def _reads_back(op: Any, operands: list[Any]) -> bool:
    """Indexing is tagged as data-dependent, which it is only with a mask."""
    return op is not torch.ops.aten.index.Tensor or any(
        index is not None and index.dtype in (torch.bool, torch.uint8) for index in operands[1:]
    )


def _is_on(operand: Any, device: torch.device) -> bool:
    return getattr(operand, "device", operand) in (device, torch.device(device.type))


def _address(x: torch.Tensor) -> int:
    """What tensors that share memory have in common. Empty ones share with none."""
    return x.untyped_storage().data_ptr() or -id(x)


def _extent(x: torch.Tensor) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride()))


def _is_dense(x: torch.Tensor) -> bool:
    return x.permute(sorted(range(x.ndim), key=x.stride, reverse=True)).is_contiguous()


def _whole_storage(x: torch.Tensor) -> torch.Tensor:
    length = x.untyped_storage().nbytes() // x.element_size()
    return x if length == x.numel() and _is_dense(x) else view(x, (length,), (1,), -x.storage_offset())
