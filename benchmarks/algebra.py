"""Jobs in which a rule removes most of the work, written as their users write them, at sizes for a CPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.models import Built, Model
from benchmarks.savings import Use
from benchmarks.workloads import Workload, meta

Layer = tuple[Tensor, Tensor]


def next_token(batch: int, tiny: bool) -> Built:
    """Hugging Face's GPT-2 with three layers, on 256 tokens."""
    import transformers

    config = transformers.GPT2Config(n_layer=3, use_cache=False)
    network = transformers.AutoModelForCausalLM.from_config(config)
    last_logits = lambda network, tokens: network(tokens).logits[:, -1]
    return Use(network, last_logits), [torch.randint(config.vocab_size, (batch, 256))]


def first_token(x: Tensor, norm: Layer, up: Layer, down: Layer, head: Layer) -> Tensor:
    """A vision transformer's last MLP block, and its classifier."""
    x = x + F.linear(F.gelu(F.linear(F.layer_norm(x, x.shape[-1:], *norm), *up)), *down)
    return F.linear(x[:, 0], *head)


def grouped_decoding(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    from transformers.integrations.sdpa_attention import repeat_kv

    count = q.shape[1] // k.shape[1]
    return F.scaled_dot_product_attention(q, repeat_kv(k, count), repeat_kv(v, count), mask)


def cases(dtype: torch.dtype) -> dict[str, Workload | Model]:
    """With the sizes of ViT-B and of Llama 3 8B."""
    t = lambda *shape, **keywords: meta(*shape, dtype=dtype, **keywords)
    layer = lambda rows, columns: (t(rows, columns, fill=lambda x: x.normal_(0, columns**-0.5)), t(rows))
    block = [(t(768), t(768)), layer(3072, 768), layer(768, 3072), layer(1000, 768)]
    cache = [t(1, 8, 4096, 128) for _ in "kv"]
    return {
        "next_token": Model(next_token, batch=1, train=False, dtype=dtype),
        "first_token": Workload(first_token, [t(4, 197, 768), *block]),
        "grouped_decoding": Workload(grouped_decoding, [t(1, 32, 1, 128), *cache, t(1, 1, 1, 4096)]),
    }
