import math

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from tests.frontend.rewrite.support import leaf, meta, rewritten


def llama_style(q, k, v, mask):
    scores = torch.matmul(q, k.transpose(2, 3)) * q.shape[-1] ** -0.5 + mask.float() * -1e4
    weights = F.softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype)
    return torch.matmul(F.dropout(weights, 0.1, training=False), v).transpose(1, 2).contiguous()


def causal(q, k, v, mask):
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))
    return scores.masked_fill(torch.ones_like(mask).triu(1), -math.inf).softmax(-1) @ v


def padded(q, k, v, mask):
    scores = torch.bmm(q[0] * 0.3, k[0].mT)
    return torch.bmm(torch.softmax(scores.masked_fill_(mask, -1e9), 2), v[0])


@pytest.mark.parametrize("fn", [llama_style, causal, padded])
def test_hand_written_attention_becomes_one_call(fn):
    mask = torch.rand(5, 5) < 0.4
    mask[2] = fn is padded  # a row with nothing to attend to
    qkv = [leaf(2, 3, 5, 8) for _ in range(3)]
    result = rewritten(fn, *qkv, mask, numerics="fast", exact=False, aot=True)
    assert "attention" in result.fired and "softmax" not in result.code


def test_the_plan_holds_no_matrix_of_scores():
    qkv, mask = [meta(2, 8, 2048, 64) for _ in range(3)], meta(2048, 2048, dtype=torch.bool)
    report = fxfuse.explain(causal, (*qkv, mask), options={"numerics": "fast"})
    assert report.peak_bytes < 2 * 8 * 2048 * 2048


def test_a_bias_costs_no_pass_of_its_own_where_no_rounding_is_lost():
    args = meta(4096, 512), meta(512, 512), meta(512)
    layer = lambda x, w, b: x @ w + b
    assert fxfuse.explain(layer, args).launches == 2
    assert fxfuse.explain(layer, args, options={"numerics": "fast"}).launches == 1
    wide = [x.float() for x in args]
    assert fxfuse.explain(layer, wide).launches == 1
    report = fxfuse.explain(lambda x, w, b: F.gelu(x @ w + b), wide)
    assert report.launches == 2 and report.rewrites == []
