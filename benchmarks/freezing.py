"""Inference on the CPU in float32 with `freeze`, beside Inductor with its own freezing.

python -m benchmarks.freezing [MODEL ...]
"""

import argparse
from dataclasses import replace
from typing import Any

import torch
from tabulate import tabulate

import fxfuse
from benchmarks.models import MODELS

NAMES = [name for name, model in MODELS.items() if model.batch == 1 and not model.train]
ARMS = {
    "inductor": {"backend": "inductor", "options": {"freezing": True}},
    "fxfuse": {"backend": "fxfuse"},
    "frozen": {"backend": "fxfuse", "options": {"freeze": True}},
}


def row(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    model, args = replace(MODELS[name], dtype=torch.float32).make("cpu")
    found = fxfuse.compare(model, args, backends=ARMS, budget=2, warm=False, plan=False)
    cell = lambda arm: arm.seconds * 1e3 if arm.correct else arm.error or "wrong"
    return {"model": name, **{f"{label} ms": cell(found[label]) for label in ARMS}}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.freezing", description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", help=f"default: all but Llama, of {', '.join(NAMES)}")
    names = parser.parse_args().models or [name for name in NAMES if not name.startswith("llama")]
    if unknown := set(names) - set(NAMES):
        parser.error(f"unknown model {min(unknown)!r}. Valid: {', '.join(NAMES)}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, float32")
    print(tabulate(map(row, names), "keys", "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
