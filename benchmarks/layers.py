"""The functions that the workloads run, written as their users write them."""

from __future__ import annotations

from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex
from torch.optim.adamw import adamw

Tensors = list[Tensor]
# torch refuses meta tensors, on which the workloads are planned.
flex._validate_device = lambda q, k, v, check=flex._validate_device: q.is_meta or check(q, k, v)


def bias_gelu(x: Tensor, b: Tensor) -> Tensor:
    return F.gelu(x + b)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def swiglu_packed(x: Tensor) -> Tensor:
    return swiglu(*x.chunk(2, -1))


def rmsnorm(x: Tensor, w: Tensor) -> Tensor:
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def residual_rmsnorm(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    h = x + residual
    return rmsnorm(h, w), h


def layernorm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.layer_norm(x, w.shape, w, b)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), target)


def rotate_half(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Takes [batch, seq, heads, dim] and returns [batch, heads, seq, dim]."""
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def lstm_cell(from_x: Tensor, from_h: Tensor, bias: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
    """The cell after its two matmuls."""
    i, f, z, o = (from_x + from_h + bias).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * z.tanh()
    return o.sigmoid() * c.tanh(), c


def adamw_loop(ps: Tensors, gs: Tensors, ms: Tensors, vs: Tensors, step: Tensor) -> None:
    c1, c2 = 1 - 0.9**step, (1 - 0.999**step).sqrt()
    for p, grad, m, v in zip(ps, gs, ms, vs):
        m.lerp_(grad, 0.1)
        v.mul_(0.999).addcmul_(grad, grad, value=0.001)
        p.mul_(1 - 1e-5).sub_(m / (v.sqrt() / c2 + 1e-8) * (1e-3 / c1))


def adamw_foreach(ps: Tensors, gs: Tensors, ms: Tensors, vs: Tensors, steps: Tensors) -> None:
    """The implementation torch.optim.AdamW(foreach=True) runs under torch.compile."""
    step = lambda: adamw(ps, gs, ms, vs, [], steps, foreach=True, capturable=True, amsgrad=False, beta1=0.9,
                         beta2=0.999, lr=1e-3, weight_decay=1e-2, eps=1e-8, maximize=False)  # fmt: skip
    if torch.compiler.is_compiling() or ps[0].is_cuda:
        step()
    elif ps[0].is_cpu:  # eager has this form for accelerators only, and the other rounds differently
        with mock.patch("torch.optim.adam._get_capturable_supported_devices", return_value=["cpu"]):
            step()


def groupnorm_silu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 32, w, b))


def batchnorm_relu(x: Tensor, w: Tensor, b: Tensor, mean: Tensor, var: Tensor) -> Tensor:
    return F.relu(F.batch_norm(x, mean, var, w, b, training=True))


def cat_matmul(a: Tensor, b: Tensor, c: Tensor, w: Tensor) -> Tensor:
    return torch.cat([a, b, c], 1) @ w


def box_iou(a: Tensor, b: Tensor) -> Tensor:
    area_a = (a[:, 2] - a[:, 0]) * (a[:, 3] - a[:, 1])
    area_b = (b[:, 2] - b[:, 0]) * (b[:, 3] - b[:, 1])
    wh = (torch.min(a[:, None, 2:], b[:, 2:]) - torch.max(a[:, None, :2], b[:, :2])).clamp(min=0)
    inter = wh[..., 0] * wh[..., 1]
    return inter / (area_a[:, None] + area_b - inter)


def transposed_add(a: Tensor, b: Tensor) -> Tensor:
    return a + b.t()


def column_sum(x: Tensor) -> Tensor:
    return x.sum(0)


def einsum3(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Left to right builds an [i, k] matrix. torch reorders only if opt_einsum is installed."""
    return torch.einsum("ij,jk,kl->il", a, b, c)


def llama_layer(
    x: Tensor,
    w: dict[str, Tensor],
    cos: Tensor,
    sin: Tensor,
    cache: tuple[Tensor, Tensor, Tensor] | None = None,
) -> Tensor:
    batch, seq, _ = x.shape
    h = rmsnorm(x, w["norm1"])
    q, k, v = (F.linear(h, w[name]).view(batch, seq, -1, cos.shape[-1]) for name in "qkv")
    (q, k), v = rope(q, k, cos, sin), v.transpose(1, 2)
    if cache is not None:
        keys, values, position = cache
        keys[:, :, position], values[:, :, position] = k, v
        k, v = keys, values
    h = F.scaled_dot_product_attention(q, k, v, is_causal=cache is None, enable_gqa=True)
    x = x + F.linear(h.transpose(1, 2).reshape(batch, seq, -1), w["o"])
    h = rmsnorm(x, w["norm2"])
    return x + F.linear(swiglu(F.linear(h, w["gate"]), F.linear(h, w["up"])), w["down"])


def bert_layer(x: Tensor, w: dict[str, tuple[Tensor, Tensor]], p: float = 0.0) -> Tensor:
    batch, seq, _ = x.shape
    q, k, v = (F.linear(x, *w[name]).view(batch, seq, -1, 64).transpose(1, 2) for name in "qkv")
    h = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, seq, -1)
    x = layernorm(x + F.dropout(F.linear(h, *w["o"]), p, p > 0), *w["norm1"])
    h = F.linear(F.gelu(F.linear(x, *w["up"])), *w["down"])
    return layernorm(x + F.dropout(h, p, p > 0), *w["norm2"])


def quantised_linear(x: Tensor, norm: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
    """The weights are int8 or float8, with a scale for each output."""
    return F.linear(rmsnorm(x, norm), weights.to(x.dtype)) * scales


def int4_linear(x: Tensor, norm: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    """Two weights to a byte, with a scale for each group of inputs."""
    codes = torch.stack([packed & 15, packed >> 4], -1).view(*scales.shape, -1)
    weights = (codes.to(x.dtype) - 8) * scales[..., None]
    return F.linear(rmsnorm(x, norm), weights.flatten(1))


def _to_float8(x: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    most = torch.finfo(torch.float8_e4m3fn).max
    scale = largest.float().clamp(min=1e-12) / most
    return (x.float() / scale).clamp(-most, most).to(torch.float8_e4m3fn), scale


def norm_float8_rows(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    h = rmsnorm(x, w)
    return _to_float8(h, h.abs().amax(-1, keepdim=True))


def norm_float8_tensor(x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    h = rmsnorm(x, w)
    return _to_float8(h, h.abs().amax())


def bilinear_add(coarse: Tensor, fine: Tensor) -> Tensor:
    """One step down a feature pyramid."""
    return fine + F.interpolate(coarse, fine.shape[2:], mode="bilinear")


def dropout_layernorm(x: Tensor, residual: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return layernorm(F.dropout(x + b, 0.1) + residual, w, b)


def softmax_dropout(scores: Tensor, bias: Tensor) -> Tensor:
    """Attention between its matmuls, as T5 writes it."""
    return F.dropout((scores + bias).float().softmax(-1).type_as(scores), 0.1)


def flex_alibi(q: Tensor, k: Tensor, v: Tensor, w: Tensor, slopes: Tensor) -> Tensor:
    """Causal attention with normalised queries and keys, and a bias that grows with distance."""

    def alibi(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return torch.where(i >= j, score + slopes[head] * (j - i), -torch.inf)

    return flex.flex_attention(rmsnorm(q, w), rmsnorm(k, w), v, alibi)


def cat_activations(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.cat([F.silu(a), F.relu(b), c * 0.5], -1)


def window_softmax(scores: Tensor, table: Tensor, index: Tensor, mask: Tensor) -> Tensor:
    """Shifted-window attention between its matmuls. `scores` is [images * windows, heads, n, n]."""
    _, heads, n, _ = scores.shape
    scores = scores + table[index.view(-1)].view(n, n, heads).permute(2, 0, 1)
    scores = scores.view(-1, mask.shape[0], heads, n, n) + mask[:, None]
    return scores.view(-1, heads, n, n).softmax(-1)


def maxpool_batchnorm(x: Tensor, w: Tensor, b: Tensor, mean: Tensor, var: Tensor) -> Tensor:
    """A ResNet's stem. Its backward runs through the pooling and then through the norm."""
    return F.max_pool2d(batchnorm_relu(x, w, b, mean, var), 3, 2, 1)


def small_chain(x: Tensor, layers: list[tuple[Tensor, Tensor, Tensor]]) -> Tensor:
    """Small kernels that each wait for the one before."""
    for matrix, w, b in layers:
        x = layernorm(x + F.gelu(F.linear(x, matrix)), w, b)
    return x


def small_towers(features: Tensors, scales: Tensors) -> Tensors:
    """Small kernels that do not depend on each other, as in a recommender's feature towers."""
    return [torch.tanh(x * scale + 1) for x, scale in zip(features, scales)]


def graph_layer(x: Tensor, matrix: Tensor, source: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """A graph convolution. Each edge sends a weighted row from its source to its target."""
    h = x @ matrix
    return torch.zeros_like(h).index_add(0, target, h[source] * weight[:, None]).relu()


def mixture_of_experts(x: Tensor, up: Tensor, down: Tensor, token: Tensor, gate: Tensor) -> Tensor:
    """Each expert has a fixed number of slots. The router has given each slot a token and a weight."""
    y = F.silu(x[token].view(len(up), -1, x.size(1)) @ up) @ down
    return x.index_add(0, token, y.flatten(0, 1) * gate[:, None])


def embeddings(tokens: Tensor, kinds: Tensor, words: Tensor, types: Tensor, w: Tensor, b: Tensor) -> Tensor:
    """BERT's. There are only two types, so half of all the tokens add to one row of their gradient."""
    return layernorm(F.embedding(tokens, words, padding_idx=0) + F.embedding(kinds, types), w, b)


def nucleus_filter(sorted_logits: Tensor) -> Tensor:
    """Top-p sampling keeps the likeliest tokens, until their probabilities add up to p."""
    probabilities = sorted_logits.float().softmax(-1)
    return sorted_logits.masked_fill(probabilities.cumsum(-1) - probabilities > 0.9, -1e4)


def decayed_average(gates: Tensor, values: Tensor) -> Tensor:
    """A gated recurrence along dimension 1, in its parallel form, as in a minimal GRU."""
    decay = F.logsigmoid(-gates).cumsum(1)
    return (decay + (F.logsigmoid(gates) + F.logsigmoid(values) - decay).logcumsumexp(1)).exp()
