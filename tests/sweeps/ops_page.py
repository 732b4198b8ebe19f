"""Rewrites the lists in docs/ops.md from the lowering tables: python -m tests.sweeps.ops_page"""

from pathlib import Path

from fxfuse.frontend.decompositions.table import DECOMPOSITIONS, RANDOM_DECOMPOSITIONS
from fxfuse.ir import dtypes
from fxfuse.lower.choice import LOWERINGS
from fxfuse.lower.elementwise import ELEMENTWISE

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"
START, END = "<!-- python -m tests.sweeps.ops_page writes from here -->", "<!-- to here -->"
RESULTS = {
    dtypes.STORABLE: "any, and [float8](#float8)",
    dtypes.DTYPES: "any",
    dtypes.NUMBERS: "any but bool",
    dtypes.FLOATS: "floating point",
    dtypes.WIDE_FLOATS: "float32, float64",
    dtypes.BITS: "bool, integer",
    dtypes.INTEGERS: "integer",
}
FAMILIES = {
    "positions": "Positions",
    "barrier": "Positions",
    "pieces": "Pieces",
    "gathers": "Gathers and indexed stores",
    "windows": "Windows",
    "reductions": "Reductions",
}


def names(ops):
    return ", ".join(
        sorted({f"`{op.overloadpacket.__name__}`" for op in ops}, key=lambda name: name.strip("`_"))
    )


def family(op):
    lower = LOWERINGS[op].lower
    module = getattr(lower, "func", lower).__module__.rpartition(".")[2]
    return FAMILIES.get(module, module.capitalize())


def lists():
    lines = ["## Elementwise", "", "| Dtype of the result | Ops |", "|---|---|"]
    assert {entry.dtypes for entry in ELEMENTWISE.values()} == set(RESULTS)
    for results, label in RESULTS.items():
        lines.append(
            f"| {label} | {names(op for op, entry in ELEMENTWISE.items() if entry.dtypes == results)} |"
        )
    lines += ["", "## Moving and combining elements", "", "| Family | Ops |", "|---|---|"]
    for label in sorted(set(map(family, LOWERINGS))):
        lines.append(f"| {label} | {names(op for op in LOWERINGS if family(op) == label)} |")
    lines += ["", "## Expanded into the ops above", "", names(DECOMPOSITIONS)]
    lines += ["", f'Only under `numerics="fast"`: {names(RANDOM_DECOMPOSITIONS)}']
    return "\n".join(lines)


def current_page():
    before, _, rest = PAGE.read_text().partition(START)
    return f"{before}{START}\n{lists()}\n{END}{rest.partition(END)[2]}"


if __name__ == "__main__":
    PAGE.write_text(current_page())
