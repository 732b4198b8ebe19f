"""Whole models with random weights, built from their configurations with no network.

`MODELS[name]` is full size and `TINY_MODELS[name]` is for the interpreter. The transformers have
their usual widths and six layers, so that each compiles in seconds. They have no dropout, so that
results can be checked element by element: the `bert_train` workload has it.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.unet import UNet

LAYERS = 6
Built = tuple[nn.Module, list[Tensor]]


class Task(nn.Module):
    """A network's logits, or its loss when it is given targets."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor, targets: Tensor | None = None) -> Tensor:
        out = self.network(x)
        out = out if isinstance(out, Tensor) else out.logits
        if targets is None:
            return out
        if targets.is_floating_point():
            return F.mse_loss(out.float(), targets.float())
        return F.cross_entropy(out.float().flatten(0, -2), targets.flatten())


def language(kind: str, head: str, batch: int, tiny: bool, full: dict[str, int], **settings: Any) -> Built:
    import transformers

    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 200}
    sizes = sizes | {"bos_token_id": 0, "eos_token_id": 0} if tiny else full | {"num_hidden_layers": LAYERS}
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes, **settings)
    network = getattr(transformers, head).from_config(config, attn_implementation="sdpa")
    return network, [torch.randint(config.vocab_size, (batch, 16 if tiny else 512)) for _ in range(2)]


def llama(batch: int, tiny: bool) -> Built:
    full = {"hidden_size": 2048, "num_attention_heads": 32, "vocab_size": 32000}
    settings = {"intermediate_size": 96 if tiny else 8192, "num_key_value_heads": 2 if tiny else 8}
    return language("llama", "AutoModelForCausalLM", batch, tiny, full, **settings)


def gpt2(batch: int, tiny: bool) -> Built:
    settings = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return language("gpt2", "AutoModelForCausalLM", batch, tiny, {}, **settings)


def bert(batch: int, tiny: bool) -> Built:
    settings = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return language(
        "bert", "AutoModelForMaskedLM", batch, tiny, {}, intermediate_size=96 if tiny else 3072, **settings
    )


def _classifier(name: str, batch: int, side: int, **settings: Any) -> Built:
    import timm

    network = timm.create_model(name, pretrained=False, **settings)
    return network, [torch.randn(batch, 3, side, side), torch.randint(network.num_classes, (batch,))]


def vit(batch: int, tiny: bool) -> Built:
    small = {"img_size": 32, "patch_size": 8, "embed_dim": 64, "num_heads": 4, "depth": 1, "num_classes": 10}
    return _classifier(
        "vit_base_patch16_224", batch, 32 if tiny else 224, **(small if tiny else {"depth": LAYERS})
    )


def resnet(batch: int, tiny: bool) -> Built:
    """The tiny one ends in 2 by 2 maps: over fewer values, batch norm's gradient is mostly rounding."""
    small = {"layers": (1, 1, 1, 1), "channels": (8, 8, 16, 16), "num_classes": 10, "zero_init_last": False}
    return _classifier(
        "resnet18", batch, 40 if tiny else 224, **(small if tiny else {"zero_init_last": False})
    )


def unet(batch: int, tiny: bool) -> Built:
    network = UNet((16, 32), groups=4) if tiny else UNet((128, 256, 512), groups=32)
    side = 8 if tiny else 64
    return network, [torch.randn(batch, 4, side, side) for _ in range(2)]


@dataclass(frozen=True)
class Model:
    build: Callable[[int, bool], Built]
    batch: int
    train: bool
    tiny: bool = False
    dtype: torch.dtype = torch.bfloat16

    def make(self, device: str | torch.device) -> Built:
        """The module and its arguments, drawn from torch's global random stream."""
        with torch.device(device):
            network, inputs = self.build(self.batch, self.tiny)
        task = Task(network).to(device, self.dtype, memory_format=torch.channels_last)
        inputs = [x.to(self.dtype, memory_format=torch.channels_last) if x.ndim == 4 else x for x in inputs]
        return task.train(self.train).requires_grad_(self.train), inputs[: 1 + self.train]

    def floor(self) -> None:
        """There is none worth stating while matmuls are eager calls."""


LARGE_BATCH = {llama: 16, gpt2: 16, bert: 32, vit: 128, resnet: 128, unet: 32}
_SUFFIXES = {False: "", True: "_train"}
MODELS = {
    f"{build.__name__}_b{batch}{suffix}": Model(build, batch, train)
    for build, large in LARGE_BATCH.items()
    for train, suffix in _SUFFIXES.items()
    for batch in (1, large)
}
TINY_MODELS = {
    build.__name__ + suffix: Model(build, 2, train, tiny=True, dtype=torch.float32)
    for build in LARGE_BATCH
    for train, suffix in _SUFFIXES.items()
}
