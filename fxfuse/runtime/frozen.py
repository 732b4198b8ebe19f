"""The `freeze` option: keeps a graph's constants between calls, until one of their sources changes."""

import logging
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxfuse._compat.storage import address_of, version_of
from fxfuse.ir.backend import Boxed
from fxfuse.ir.symbolic import hint
from fxfuse.runtime.conform import conform

log = logging.getLogger(__name__)
Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # sizes, strides and dtype


@dataclass(frozen=True)
class _Kept:
    stamps: list[tuple[int, int]]  # each source's identity and version
    constants: list[Any]
    watchers: list[weakref.ref]  # drop all this when a source's memory is freed, and its address with it


@dataclass(frozen=True)
class FrozenCall:
    """As `CompiledGraph`. `each_call` takes a call's arguments, and then what `once` gives for `sources`."""

    once: Callable[[], Boxed]
    each_call: Callable[[], Boxed]
    sources: Sequence[int]
    layouts: Sequence[Layout | None]  # those that `each_call` was planned for

    def __call__(self) -> Boxed:
        once, each_call, positions = self.once(), self.each_call(), self.sources
        # By the sources' addresses, as the layers of a model may all call one graph.
        kept: dict[tuple[int, ...], _Kept] = {}

        def compute(sources: list[Tensor], key: tuple[int, ...], stamps: list[tuple[int, int]]) -> _Kept:
            log.info("computing %d constants from parameters and buffers", len(self.layouts))
            kept.pop(key, None)
            results = zip(once(list(sources)), self.layouts)
            constants = [conform(x, *layout, aligned=True) if layout else x for x, layout in results]
            watchers = [weakref.ref(x.untyped_storage(), lambda _: kept.pop(key, None)) for x in sources]
            found = kept[key] = _Kept(stamps, constants, watchers)
            return found

        def run(args: list[Any]) -> Any:
            sources = [args[at] for at in positions]
            key, stamps = tuple(map(address_of, sources)), [(id(x), version_of(x)) for x in sources]
            if (found := kept.get(key)) is None or found.stamps != stamps:
                found = compute(sources, key, stamps)
            args += found.constants
            return each_call(args)

        return run


def result_layouts(module: fx.GraphModule) -> list[Layout | None]:
    numbers = lambda sizes: tuple(map(hint, sizes))
    results = (node.meta["val"] for node in module.graph.output_node().all_input_nodes)
    return [
        (numbers(x.shape), numbers(x.stride()), x.dtype) if isinstance(x, Tensor) else None for x in results
    ]
