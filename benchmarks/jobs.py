"""Jobs beyond dense layers: scatters, scans, quantisation, dropout, and awkward ways of writing a program."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import layers, patterns
from benchmarks.workloads import WORKLOADS, Sizes, Workload, build, meta

ODD_ROW = 50257  # GPT-2's vocabulary
AT_THESE_SIZES = [
    *("graph_layer", "graph_layer_train", "moe_train", "embeddings_train", "nucleus_filter", "min_gru"),
    *("dropout_layernorm_train", "softmax_dropout_train", "norm_float8_rows", "norm_float8_tensor"),
    *("bilinear_add", "bilinear_add_train", "flex_alibi"),
]
DECODING = ["decode_int8", "decode_int4", "decode_float8"]  # at full size, as a real model's weights are


def ray_weights(density: Tensor, step: Tensor) -> Tensor:
    """Volume rendering: a sample's opacity, times the light that reaches it."""
    clear = (-density.relu() * step).exp()
    return (1 - clear) * F.pad(clear[:, :-1], (1, 0), value=1).cumprod(-1)


def reflected(x: Tensor) -> Tensor:
    """Between the convolutions of an image-to-image network."""
    return F.pad(x.relu(), (1, 1, 1, 1), mode="reflect")


def _own(rows: int, images: int, dtype: torch.dtype) -> dict[str, Workload]:
    steps = meta(16 * rows, 192, dtype=torch.float32, fill=lambda x: x.uniform_(0, 0.1))
    return {
        "ray_weights": Workload(ray_weights, [meta(*steps.shape, dtype=torch.float32), steps]),
        "odd_softmax": Workload(layers.softmax, [meta(rows // 8, ODD_ROW, dtype=dtype)]),
        "reflected": Workload(reflected, [meta(images, 256, 64, 64, dtype=dtype)]),
    }


def for_a_cpu(sizes: Sizes) -> dict[str, Workload]:
    """In float32, but for the quantised weights."""
    rows, width, vocab = sizes.rows, sizes.width, 8 * sizes.vocab
    t = lambda *shape, **keywords: meta(*shape, **{"dtype": torch.float32, **keywords})
    weight = lambda *shape, **keywords: t(*shape, fill=lambda x: x.normal_(0, 0.1), **keywords)
    targets = t(rows // 4, dtype=torch.int64, fill=lambda x: x.random_(vocab))
    inputs = {
        "checkpointed_loss_train": [t(rows // 4, 64, grad=True), weight(vocab, 64, grad=True), targets],
        "fill_rows": [t(64, 16 * width)],
        "softmax_total": [t(rows // 8, vocab)],
        "kl_divergence": [t(rows // 8, vocab), t(rows // 8, vocab)],
        "lone_write": [t(rows, 64), weight(64, width), t(width)],
    }
    built = build(replace(sizes, dtype=torch.float32))
    return {
        **{name: built[name] for name in AT_THESE_SIZES},
        **{name: WORKLOADS[name] for name in DECODING},
        **{name: replace(patterns.PATTERNS[name], inputs=given) for name, given in inputs.items()},
        **_own(rows // 4, 2, torch.float32),
    }


FOR_A_GPU = _own(16384, 32, torch.bfloat16)
