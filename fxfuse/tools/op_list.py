"""`fxfuse ops`: the ATen ops that can join a kernel, read from the tables that lower them."""

import textwrap
from collections import defaultdict
from typing import Any

from fxfuse.frontend.decompositions.table import DECOMPOSITIONS, RANDOM_DECOMPOSITIONS
from fxfuse.ir import dtypes
from fxfuse.lower.choice import LOWERINGS
from fxfuse.lower.elementwise import ELEMENTWISE

WIDTH = 100
RESULTS = {
    dtypes.STORABLE: "any dtype, float8 included",
    dtypes.DTYPES: "any dtype",
    dtypes.NUMBERS: "any dtype but bool",
    dtypes.FLOATS: "floating point",
    dtypes.WIDE_FLOATS: "float32 or float64",
    dtypes.BITS: "bool or integers",
    dtypes.INTEGERS: "integers",
}


def op_list() -> str:
    groups: dict[str, list[Any]] = {f"Elementwise, giving {label}": [] for label in RESULTS.values()}
    for op, entry in ELEMENTWISE.items():
        groups[f"Elementwise, giving {RESULTS[entry.dtypes]}"].append(op)
    by_file = defaultdict(list)
    for op, lowering in LOWERINGS.items():
        function = getattr(lowering.lower, "func", lowering.lower)
        by_file[function.__module__.rpartition(".")[2].capitalize()].append(op)
    groups |= sorted(by_file.items())
    groups["Expanded into the ops above"] = list(DECOMPOSITIONS)
    groups['Only under numerics="fast"'] = list(RANDOM_DECOMPOSITIONS)
    return "\n\n".join(f"{title}\n{_names(ops)}" for title, ops in groups.items())


def _names(ops: list[Any]) -> str:
    names = sorted({op.overloadpacket.__name__ for op in ops}, key=lambda name: (name.strip("_"), name))
    return textwrap.indent(textwrap.fill(", ".join(names), WIDTH), "  ")
