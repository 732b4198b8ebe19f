"""Jobs of many small calls, in which the host's time decides: guards, wrappers, allocations and launches.

A loop here runs as plain Python, and what it calls is compiled, as when a user compiles only the model.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Made = tuple[Callable[..., Any], list[Any]]
WIDTH, HEADS, VOCABULARY = 128, 4, 1024
PROMPT, NEW_TOKENS = 16, 32
LENGTHS = (9, 17, 24, 31, 40, 53, 64, 77)
plain_loop = torch.compiler.disable(recursive=False)


@dataclass(frozen=True)
class Job:
    build: Callable[[], Made]
    train: bool = False

    def make(self, device: str | torch.device) -> Made:
        with torch.device(device):
            return self.build()

    def floor(self) -> None:
        """Bytes don't bound these."""


def one_op() -> Made:
    return lambda x: x.softmax(-1), [torch.randn(8, WIDTH)]


def small_block() -> Made:
    """With its backward, this is nearly all the fixed cost of a training call."""
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH)), [torch.randn(8, WIDTH)]


def optimizer_step() -> Made:
    """torch.optim's AdamW, on the 96 tensors of a narrow transformer."""
    layers = nn.ModuleList(nn.TransformerEncoderLayer(WIDTH // 2, HEADS, 2 * WIDTH) for _ in range(8))
    for parameter in layers.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer = torch.optim.AdamW(layers.parameters())
    return lambda: optimizer.step(), []


def _llama() -> nn.Module:
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 3 * WIDTH, "vocab_size": VOCABULARY}
    counts = {"num_hidden_layers": 2, "num_attention_heads": HEADS, "num_key_value_heads": HEADS // 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **counts)).eval()


def varying_lengths() -> Made:
    """One graph, with a dynamic length, serves eight sequences."""
    model, sequences = _llama(), [torch.randint(VOCABULARY, (1, length)) for length in LENGTHS]
    for tokens in sequences:
        torch._dynamo.maybe_mark_dynamic(tokens, 1)

    def log_probabilities(tokens: Tensor) -> Tensor:
        return F.log_softmax(model(tokens, use_cache=False).logits, -1)

    @plain_loop
    def score(sequences: list[Tensor]) -> list[Tensor]:
        return list(map(log_probabilities, sequences))

    return lambda sequences: score(sequences), [sequences]


def generate() -> Made:
    """The loop of `generate`, greedy and with a static cache: one graph for the prompt, one for a token."""
    import transformers

    model = _llama()
    cache = transformers.StaticCache(model.config, PROMPT + NEW_TOKENS)
    empty_cache = torch.compiler.disable(cache.reset)

    def next_token(tokens: Tensor) -> Tensor:
        # The cache goes by position, as its keyword differs between versions.
        return model(tokens, None, None, cache, logits_to_keep=1).logits.argmax(-1)

    with torch.no_grad():
        next_token(torch.zeros(1, 1, dtype=torch.int64))  # the cache's first use allocates it

    @plain_loop
    def decode(prompt: Tensor) -> Tensor:
        empty_cache()
        tokens = [prompt]
        for _ in range(NEW_TOKENS):
            tokens.append(next_token(tokens[-1]))
        return torch.cat(tokens, 1)

    return lambda prompt: decode(prompt), [torch.randint(VOCABULARY, (1, PROMPT))]


JOBS = {
    "one_op": Job(one_op),
    "small_block_train": Job(small_block, train=True),
    "varying_lengths": Job(varying_lengths),
    "generate": Job(generate),
    "optimizer_step": Job(optimizer_step),
}
