"""What the rules that remove work do for unmodified Hugging Face and timm models.

    python -m benchmarks.savings [JOB ...]

Plans each job for an H100, with its rule and without it. Needs no GPU.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

import fxfuse
from benchmarks import models
from fxfuse.options import check_choice

Built = tuple[nn.Module, list[Any]]
CACHED_TOKENS = 4096


class Use(nn.Module):
    """A network, and what its user does with it."""

    def __init__(self, network: nn.Module, use: Callable[..., Tensor]) -> None:
        super().__init__()
        self.network, self.use = network, use

    def forward(self, *args: Any) -> Tensor:
        return self.use(self.network, *args)


def next_token(build: Callable[[int, bool], Built]) -> Callable[[bool], Built]:
    def job(tiny: bool) -> Built:
        network, (tokens, _) = build(16, tiny)
        return Use(network, lambda network, tokens: network(tokens).logits[:, -1]), [tokens]

    return job


def as_benchmarked(build: Callable[[int, bool], Built]) -> Callable[[bool], Built]:
    def job(tiny: bool) -> Built:
        network, inputs = build(models.LARGE_BATCH[build], tiny)
        return models.Task(network), inputs

    return job


def bert_classifier(tiny: bool) -> Built:
    """With its dropout."""
    network, (tokens, _) = models.language("bert", "AutoModelForSequenceClassification", 32, tiny, {})
    labels = torch.randint(2, tokens.shape[:1])
    return Use(network, lambda network, tokens, labels: network(tokens, labels=labels).loss), [tokens, labels]


def llama_decoding(attention: str) -> Callable[[bool], Built]:
    def job(tiny: bool) -> Built:
        import transformers

        network, (tokens, _) = models.llama(8, tiny)
        network.set_attn_implementation(attention)
        config, length = network.config, 16 if tiny else CACHED_TOKENS
        cache = transformers.StaticCache(config, max_cache_len=length)
        cache.early_initialization(
            8, config.num_key_value_heads, config.head_dim, network.dtype, tokens.device
        )
        step = lambda network, token, mask, cache: network(token, mask, past_key_values=cache).logits
        return Use(network, step), [tokens[:, :1], torch.zeros(8, 1, 1, length), cache]

    return job


def llama_loss(tiny: bool) -> Built:
    """16,384 tokens, and Llama 3's vocabulary."""
    network, (tokens, _) = models.llama(32, tiny)
    network.resize_token_embeddings(1024 if tiny else 128256, mean_resizing=False)
    return Use(network, lambda network, tokens: network(tokens, labels=tokens).loss), [tokens]


@dataclass(frozen=True)
class Job:
    rule: str
    build: Callable[[bool], Built]
    train: bool = False

    def make(self, device: str, dtype: torch.dtype, tiny: bool = False) -> Built:
        default = torch.get_default_dtype()
        torch.set_default_dtype(dtype)
        try:
            with torch.device(device):
                module, args = self.build(tiny)
        finally:
            torch.set_default_dtype(default)
        return module.train(self.train).requires_grad_(self.train), args


JOBS = {
    "gpt2_next_token": Job("hoist_slices", next_token(models.gpt2)),
    "llama_next_token": Job("hoist_slices", next_token(models.llama)),
    "vit_train": Job("hoist_slices", as_benchmarked(models.vit), train=True),
    "bert_classifier_train": Job("hoist_slices", bert_classifier, train=True),
    "llama_decoding": Job("grouped_attention", llama_decoding("sdpa")),
    "llama_decoding_by_hand": Job("grouped_matmul", llama_decoding("eager")),
    "llama_loss_train": Job("chunked_cross_entropy", llama_loss, train=True),
    "gpt2_train": Job("pad_matmul", as_benchmarked(models.gpt2), train=True),
    "bert_train": Job("pad_matmul", as_benchmarked(models.bert), train=True),
}


def row(name: str) -> dict[str, Any]:
    job = JOBS[name]
    module, args = job.make("meta", torch.bfloat16)
    off, on = (
        fxfuse.explain(module, args, backward=job.train, options={"disable": disabled})
        for disabled in ([job.rule], [])
    )
    return {
        "job": name,
        "firings": f"{job.rule} x{on.rewrites.count(job.rule)}",
        "launches": f"{off.launches} to {on.launches}",
        "GB moved": f"{off.bytes_moved / 1e9:.2f} to {on.bytes_moved / 1e9:.2f}",
        "peak GB": f"{off.peak_bytes / 1e9:.2f} to {on.peak_bytes / 1e9:.2f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.savings", description=__doc__.partition("\n")[0])
    parser.add_argument("jobs", nargs="*", help=f"default: all of {', '.join(JOBS)}")
    names = parser.parse_args().jobs or list(JOBS)
    try:
        for name in names:
            check_choice("job", name, JOBS)
    except ValueError as error:
        parser.error(str(error))
    print(tabulate(map(row, tqdm(names, leave=False)), "keys", "github"))


if __name__ == "__main__":
    main()
