"""Inference on the CPU with `freeze`, beside Inductor with its own freezing.

python -m benchmarks.freezing [CASE ...]
"""

import argparse
from typing import Any

import torch
from tabulate import tabulate
from torch._inductor import config

import fxfuse
from benchmarks.cpu import SETS

CASES = {
    name: model
    for group in ("models32", "models16")
    for name, model in SETS[group].items()
    if "_train" not in name
}
DEFAULT = [name for name in CASES if name.endswith("_b1@models32")]
ARMS = {"inductor": {"backend": "inductor"}, "fxfuse": {"backend": "fxfuse", "options": {"freeze": True}}}


def row(name: str) -> list[Any]:
    torch.manual_seed(0)
    model, args = CASES[name].make("cpu")
    # Dynamo must see this setting too. Given only as an option, it leaves the weights as arguments.
    with config.patch(freezing=True):
        found = fxfuse.compare(model, args, backends=ARMS, warm=False, plan=False)
    arms = [found[label] for label in ("eager", *ARMS)]
    times = [arm.seconds * 1e3 if arm.correct else arm.error or "wrong" for arm in arms]
    speedup = found["inductor"].seconds / found["fxfuse"].seconds if all(x.correct for x in arms) else None
    return [name, *times, speedup]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.freezing", description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"default: {', '.join(DEFAULT)}")
    names = parser.parse_args().cases or DEFAULT
    if unknown := set(names) - set(CASES):
        parser.error(f"unknown case {min(unknown)!r}. Valid: {', '.join(CASES)}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    headers = ["case", "eager ms", "inductor ms", "fxfuse ms", "speedup"]
    print(tabulate(map(row, names), headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
