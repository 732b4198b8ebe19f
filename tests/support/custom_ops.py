"""Custom ops that do what a compiler might wrongly assume they don't."""

import torch

KEPT = []  # every tensor that `cached` gave out, or that `keeping` was given


def _define(name, real, fake=torch.empty_like, schema="(Tensor x) -> Tensor", writes=()):
    op = torch.library.custom_op(f"fxfuse_test::{name}", real, mutates_args=writes, schema=schema)
    op.register_fake(fake)
    return op


def _cached(x):
    if not KEPT:
        KEPT.append(torch.ones_like(x))
    return KEPT[0]


def _bump(xs, y):
    for x in xs:
        x.add_(y)
    return y * 2


transposing = _define("transposing", lambda x: x.t().contiguous().t())
misaligned = _define("misaligned", lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape))
negated = _define("negated", lambda x: torch._neg_view(x.clone()))
cached = _define("cached", _cached)
keeping = _define("keeping", lambda x: KEPT.append(x), lambda x: None, "(Tensor x) -> ()")
keeping.register_effect(torch.library.EffectType.ORDERED)
bump = _define(
    "bump", _bump, lambda xs, y: torch.empty_like(y), "(Tensor(a!)[] xs, Tensor y) -> Tensor", ["xs"]
)
arena = _define(  # named as one of the host function's own variables
    "arena",
    lambda x, text: (x + len(text), None, 3),
    lambda x, text: (torch.empty_like(x), None, 3),
    "(Tensor x, str text) -> (Tensor, Tensor?, int)",
)
