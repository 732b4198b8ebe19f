"""The cases that are timed on a CPU: the same workloads and models, at sizes that suit it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch

from benchmarks import algebra, jobs
from benchmarks.host_bound import JOBS, Job
from benchmarks.models import MODELS, Built, Model
from benchmarks.workloads import WORKLOADS, Sizes, Workload, build

DTYPES = {32: torch.float32, 16: torch.bfloat16}
# Their largest operands take 1 to 8 MB, which a last-level cache holds, and 64 MB or more, which it doesn't.
IN_CACHE = Sizes(1024, 1024, 896, 2048, 1, 1024, 8, 64, 4, 128, 32, repeats=1)
# Nothing was tuned to these: sizes that divide nothing, and images with their channels first.
UNTUNED = Sizes(1499, 777, 1111, 3001, 1, 601, 12, 80, 3, 96, 45, repeats=1, nhwc=False)
IN_MEMORY = {
    32: Sizes(16384, 1024, 1024, 2048, 16, 1024, 16, 64, 32, 128, 64, repeats=16),
    16: Sizes(32768, 1024, 1024, 2048, 32, 1024, 16, 64, 64, 128, 64, repeats=32),
}
MEMORY_BOUND = [
    *(
        name + suffix
        for name in (
            *(
                "bias_gelu",
                "swiglu",
                "swiglu_packed",
                "residual_rmsnorm",
                "layernorm",
                "cross_entropy",
                "rope",
            ),
            *("lstm_cell", "groupnorm_silu", "batchnorm_relu", "maxpool_batchnorm", "window_softmax"),
        )
        for suffix in ("", "_train")
    ),
    *("softmax_4k", "softmax_32k", "box_iou", "transposed_add", "column_sum", "adamw_loop", "adamw_foreach"),
    *("dynamic_cat", "dynamic_softmax", "dynamic_groupnorm"),
]
# One of each kind, as a large case takes ten times as long to check and time.
FEW = [
    *(
        "bias_gelu",
        "swiglu_train",
        "residual_rmsnorm",
        "layernorm_train",
        "softmax_4k",
        "cross_entropy_train",
    ),
    *("rope", "batchnorm_relu", "transposed_add", "column_sum"),
]
# Eager's generator takes most of their time, and Inductor has one of its own.
DROPOUT = ["dropout_layernorm_train", "softmax_dropout_train"]
CONVERSIONS = ["norm_float8_rows", "norm_float8_tensor", "bilinear_add", "bilinear_add_train"]
SCATTERS_AND_SCANS = ["graph_layer", "graph_layer_train", "moe_train", "embeddings_train"]
SCATTERS_AND_SCANS += ["nucleus_filter", "min_gru"]
TOKENS, LARGER_BATCH = 128, 4  # of the language models' sequences; and of every model


def _shortened(build_model: Callable[[int, bool], Built]) -> Callable[[int, bool], Built]:
    def shortened(batch: int, tiny: bool) -> Built:
        network, inputs = build_model(batch, tiny)
        return network, [x[:, :TOKENS].contiguous() if x.ndim == 2 else x for x in inputs]

    return shortened


def _sets() -> dict[str, dict[str, Workload | Model | Job]]:
    found: dict[str, dict[str, Workload | Model | Job]] = {}
    for bits, dtype in DTYPES.items():
        for kind, sizes, names in [
            ("cache", IN_CACHE, MEMORY_BOUND),
            ("memory", IN_MEMORY[bits], FEW),
            ("untuned", UNTUNED, MEMORY_BOUND),
            ("dropout", IN_CACHE, DROPOUT),
            ("indexed", IN_CACHE, SCATTERS_AND_SCANS),
            ("flex", IN_CACHE, ["flex_alibi"]),
        ]:
            built = build(replace(sizes, dtype=dtype))
            found[f"{kind}{bits}"] = {name: built[name] for name in names}
        found[f"models{bits}"] = {
            name.replace("_b1", f"_b{batch}"): replace(
                model, build=_shortened(model.build), batch=batch, dtype=dtype
            )
            for name, model in MODELS.items()
            for batch in (1, LARGER_BATCH)
            if model.batch == 1
        }
    found["decoding"] = {name: WORKLOADS[name] for name in jobs.DECODING}
    in_cache = build(IN_CACHE)
    found["conversions"] = {name: in_cache[name] for name in CONVERSIONS}
    found["algebra32"] = algebra.cases(DTYPES[32])
    found["jobs"] = dict(jobs.for_a_cpu(IN_CACHE))
    found["host"] = dict(JOBS)
    return {
        group: {f"{name}@{group}": case for name, case in cases.items()} for group, cases in found.items()
    }


SETS = _sets()
