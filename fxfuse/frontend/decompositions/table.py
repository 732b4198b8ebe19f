"""The tables of decompositions."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fxfuse.ir.backend import Backend
from fxfuse.ir.dtypes import opmath

Decompositions = dict[Any, Callable[..., Any]]

DECOMPOSITIONS: Decompositions = {}
RANDOM_DECOMPOSITIONS: Decompositions = {}  # for numerics="fast"; each takes a seed first
TRIVIAL_DECOMPOSITIONS: Decompositions = {}  # of ops that stay in eager unless they have nothing to do
CPU_DECOMPOSITIONS: Decompositions = {}  # where the CPU's kernel gives other values than CUDA's


def decomposes(*ops: Any, table: Decompositions = DECOMPOSITIONS) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        table.update(dict.fromkeys(ops, function))
        return function

    return register


def decompositions_for(backend: Backend) -> Decompositions:
    return DECOMPOSITIONS | TRIVIAL_DECOMPOSITIONS | ({} if backend.like_cuda else CPU_DECOMPOSITIONS)


def wide(x: Tensor) -> Tensor:
    return x.to(opmath(x.dtype))
