"""fxfuse against eager on the CPU, where it generates no kernels and only reuses memory.

python -m benchmarks.cpu [CASE ...]
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor

import fxfuse
from benchmarks.models import MODELS, TINY_MODELS
from fxfuse.options import check_choice


def chain(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


CHAINS = {f"chain_{rows}": rows for rows in (512, 4096)}  # rows of 4,096 floats
# Most CPUs have no bfloat16 matmul.
NETWORKS = {
    **{name: replace(model, dtype=torch.float32) for name, model in MODELS.items() if model.batch == 1},
    **{f"tiny_{name}": model for name, model in TINY_MODELS.items()},
}
EVERY = [*CHAINS, *NETWORKS]  # Llama's take some 15 GB, with the float64 reference


def row(name: str) -> dict[str, Any]:
    torch.manual_seed(0)
    train = name in NETWORKS and NETWORKS[name].train
    fn, args = NETWORKS[name].make("cpu") if name in NETWORKS else (chain, [torch.randn(CHAINS[name], 4096)])
    found = fxfuse.compare(fn, args, backward=train, backends=["fxfuse"], budget=2, warm=False, plan=False)
    if (speedup := found.speedup("fxfuse")) is None:
        return {"case": name, "verdict": found["fxfuse"].error}
    short = speedup.high < (2 if name in CHAINS else 1)
    return {
        "case": name,
        **{f"{label} ms": found[label].seconds * 1e3 for label in ("eager", "fxfuse")},
        "speedup": f"{speedup.value:.2f} ({speedup.low:.2f}-{speedup.high:.2f})",
        "verdict": "MISSED" if short else "met",
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.cpu", description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", help=f"default: all but Llama's, of {', '.join(EVERY)}")
    names = parser.parse_args().cases or [name for name in EVERY if not name.startswith("llama")]
    try:
        for name in names:
            check_choice("case", name, EVERY)
    except ValueError as error:
        parser.error(str(error))
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, float32")
    print(tabulate(map(row, names), "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
