"""Every benchmark by name, and the sets that they form."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import torch

from benchmarks import cpu, jobs
from benchmarks.dropout_models import DROPOUT_MODELS
from benchmarks.families import FAMILIES
from benchmarks.host_bound import Job
from benchmarks.models import MODELS, Model
from benchmarks.patterns import PATTERNS
from benchmarks.workloads import LARGE, SIZES, WORKLOADS, Sizes, Workload, build
from fxfuse.options import check_choice

Case = Workload | Model | Job


def _matching(*patterns: str) -> list[str]:
    return [name for name in WORKLOADS if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _rows_of(width: int) -> tuple[Sizes, list[str]]:
    names = _matching("bias_gelu*", "*rmsnorm*", "layernorm*", "softmax_4k", "column_sum", "cross_entropy")
    return replace(LARGE, width=width, vocab=width), [*names, "cross_entropy_train"]


_NOT_ADAMW = [name for name in WORKLOADS if "adamw" not in name]  # Inductor takes half a minute on each
_RESIZABLE = [name for name in _NOT_ADAMW if not name.startswith("small_")]
VARIATIONS = {
    "small": (SIZES["small"], _RESIZABLE),
    "odd": (SIZES["odd"], _RESIZABLE),
    **{f"width{width}": _rows_of(width) for width in (768, 1000, 5120, 50257)},
    "batch1": (replace(LARGE, rows=1, batch=1, images=1), _RESIZABLE),
    # In float32, attention with grouped queries has no fused kernel.
    "float32": (replace(LARGE, dtype=torch.float32), [n for n in _RESIZABLE if not n.startswith("llama")]),
    "nchw": (replace(LARGE, nhwc=False), _matching("*groupnorm*", "*batchnorm*")),
}

CASES: dict[str, Case] = {**WORKLOADS, **MODELS, **DROPOUT_MODELS, **FAMILIES, **PATTERNS, **jobs.FOR_A_GPU}
SETS = {
    # Where Inductor moves the fewest bytes possible, so that only the card's bandwidth is left to reach.
    "ceiling": [
        *_matching("bias_gelu", "swiglu*", "lstm_cell", "transposed_add", "column_sum", "rope*"),
        *("cross_entropy", "cross_entropy_train", "adamw_foreach"),
    ],
    # Where it moves more than it needs to, or launches more.
    "headroom": [
        *_matching("*norm_silu_train", "batchnorm_relu_train", "maxpool_batchnorm_train", "lstm_cell_train"),
        *_matching("cat_matmul", "box_iou", "cross_entropy_256k*", "dynamic_*", "window_softmax*", "small_*"),
        "adamw_loop",
    ],
    "models": list(MODELS),
    "dropout": list(DROPOUT_MODELS),
    "families": list(FAMILIES),
    "patterns": [*PATTERNS, *jobs.FOR_A_GPU],
}
SETS["other"] = [name for name in WORKLOADS if name not in SETS["ceiling"] + SETS["headroom"]]
for _variation, (_sizes, _names) in VARIATIONS.items():
    _built = build(_sizes)
    CASES |= {f"{name}@{_variation}": _built[name] for name in _names}
    SETS[_variation] = [f"{name}@{_variation}" for name in _names]
_FOR_A_GPU = list(CASES)
for _group, _cases in cpu.SETS.items():
    CASES |= _cases
    SETS[_group] = list(_cases)
SET_OF = {name: group for group, names in SETS.items() for name in names}
SETS |= {
    "workloads": list(WORKLOADS),
    "variations": [name for name in _FOR_A_GPU if SET_OF[name] in VARIATIONS],
    "all": _FOR_A_GPU,
}


def select(patterns: Sequence[str]) -> list[str]:
    """The cases that each name, set or shell pattern stands for, in order and once each."""
    names: list[str] = []
    for pattern in patterns:
        found = SETS.get(pattern) or [name for name in CASES if fnmatchcase(name, pattern)]
        if not found:
            check_choice("case or set", pattern, [*SETS, *WORKLOADS, *MODELS])
        names += found
    return list(dict.fromkeys(names))
