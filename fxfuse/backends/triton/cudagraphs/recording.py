"""One CUDA graph of a compiled function, with the copies that make a replay look like a call."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxfuse._compat.bindings import view
from fxfuse._compat.cuda import borrowed, capture, copy_all, empty_strided
from fxfuse._compat.rewriting import is_dense
from fxfuse._compat.storage import Watch, tree_leaves, view_base
from fxfuse.ir.backend import Boxed
from fxfuse.ir.sizes import span
from fxfuse.lower.nodes import has_plain_layout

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
        args = list(args)
        with capture(pool, side) as self.graph:
            for i in staged:
                args[i] = empty_strided(*_layout(args[i]), args[i].dtype)
            with Watch(functools.partial(_check_op, side.device, {_address(args[i]) for i in staged})):
                results = run(list(args))
        # A result is an owner or a view of one. The owners are the arguments, then each new storage.
        owners = list(args)
        self.results = list(_recipes(results, owners))
        made = range(len(args), len(owners))
        self.layouts = [(*_layout(owners[i]), owners[i].dtype) for i in made]
        self.inputs, self.outputs = _copies(owners, staged), _copies(owners, made)

    def replay(self, args: list[Any]) -> Sequence[Any]:
        owners = args + [empty_strided(*layout) for layout in self.layouts]
        for pooled, places in self.inputs:
            copy_all(pooled, [view(owners[i], *flat) if flat else owners[i] for i, flat in places])
        self.graph.replay()
        for pooled, places in self.outputs:
            copy_all([owners[i] for i, _ in places], pooled)
        return tuple(recipe(owners) for recipe in self.results)


def _recipes(results: Sequence[Any], owners: list[Any]) -> Iterator[Callable[[list[Any]], Any]]:
    """For each result, how to make it from a replay's owners. Adds new storages to `owners`."""
    same = {id(x): i for i, x in enumerate(owners) if isinstance(x, Tensor)}
    sharing = {_address(owners[i]): i for i in same.values()}
    for result in results:
        if not isinstance(result, Tensor):
            yield functools.partial(lambda constant, _: constant, result)
            continue
        if _address(result) not in sharing:
            whole = _whole_storage(view_base(result))
            sharing[_address(result)] = same[id(whole)] = len(owners)
            owners.append(whole)
        if id(result) in same:
            yield operator.itemgetter(same[id(result)])
            continue
        owner = owners[i := sharing[_address(result)]]
        if owner.dtype != result.dtype:
            raise Uncapturable("a result shares its storage with a tensor of another dtype")
        offset = result.storage_offset() - owner.storage_offset()
        yield functools.partial(_alias, i, _layout(result), offset, view_base(result) is not result)


def _alias(i: int, layout: tuple[Any, Any], offset: int, tracked: bool, owners: list[Any]) -> Tensor:
    if tracked:  # autograd knows it as a view, so it shares its owner's version counter
        return owners[i].as_strided(*layout, owners[i].storage_offset() + offset)
    return view(owners[i], *layout, offset)


def _copies(owners: list[Any], positions: Sequence[int]) -> list[tuple[list[Tensor], list[tuple[int, Any]]]]:
    """For each dtype: tensors in the pool, and their positions. One with gaps or overlaps is copied flat."""
    groups: dict[torch.dtype, Any] = defaultdict(lambda: ([], []))
    for i in positions:
        if (x := owners[i]).numel():
            flat = None if is_dense(x) else ((span(*_layout(x)),), (1,), 0)
            groups[x.dtype][0].append(borrowed(view(x, *flat) if flat else x))
            groups[x.dtype][1].append((i, flat))
    return list(groups.values())


def check_values(values: Sequence[Any], device: torch.device, role: str) -> None:
    for x in values:
        if not isinstance(x, Tensor):
            if not isinstance(x, int | float | None):
                raise Uncapturable(f"{role} is a {type(x).__name__}")
        elif x.device != device:
            raise Uncapturable(f"{role} is on {x.device}")
        elif not has_plain_layout(x):
            raise Uncapturable(f"{role} is not a plain strided tensor")


def _check_op(device: torch.device, staged: set[int], op: Any, args: Any, kwargs: Any) -> None:
    if op.namespace not in ("aten", "prims"):
        raise Uncapturable(f"{op} may have effects on the host")
    if op is torch.ops.aten.index.Tensor:  # tagged as data-dependent, which it is only with a mask
        reads_back = any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    else:
        reads_back = bool(_READS_BACK.intersection(op.tags))
    if reads_back:
        raise Uncapturable(f"{op} reads a value back to the host")
    placed = (x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor | torch.device))
    if {getattr(x, "device", x) for x in placed} - {device, torch.device("cuda")}:
        raise Uncapturable(f"{op} uses a device other than {device}")
    if "as_strided" in op.name() and isinstance(args[-1], int) and _address(args[0]) in staged:
        raise Uncapturable(f"{op} counts its offset from the storage of an argument that is copied")


def _layout(x: Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return tuple(x.shape), x.stride()


def _address(x: Tensor) -> int:
    """What tensors that share memory have in common. Empty storages are told apart by identity."""
    return x.untyped_storage().data_ptr() or -id(view_base(x))


def _whole_storage(x: Tensor) -> Tensor:
    length = x.untyped_storage().nbytes() // x.element_size()
    return x if length == x.numel() and is_dense(x) else view(x, (length,), (1,), -x.storage_offset())
