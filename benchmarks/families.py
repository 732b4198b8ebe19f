"""Further Hugging Face and timm families in training, as their configurations have them but for depth.

Each has two layers, or one in each of its stages. Dropout is as configured.
"""

from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.models import Built, Model

LAYERS = 2
TOKENS, SIDE = 512, 224


def _text(kind: str, head: str, batch: int, tiny: bool, **settings: Any) -> Built:
    import transformers

    config = transformers.AutoConfig.for_model(kind, use_cache=False, num_hidden_layers=LAYERS, **settings)
    network = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    return network, [torch.randint(config.vocab_size, (batch, TOKENS)) for _ in range(2)]


def _images(name: str, batch: int, tiny: bool, **settings: Any) -> Built:
    import timm

    network = timm.create_model(name, pretrained=False, **settings)
    return network, [torch.randn(batch, 3, SIDE, SIDE), torch.randint(network.num_classes, (batch,))]


def _efficientnet(batch: int, tiny: bool) -> Built:
    network, inputs = _images("efficientnet_b0", batch, tiny)
    network.blocks = nn.Sequential(*(stage[0] for stage in network.blocks))
    return network, inputs


def _mixer(batch: int, tiny: bool) -> Built:
    network, inputs = _images("mixer_b16_224", batch, tiny)
    network.blocks = network.blocks[:LAYERS]
    return network, inputs


def _poolformer(batch: int, tiny: bool) -> Built:
    network, inputs = _images("poolformer_s12", batch, tiny)
    for stage in network.stages:
        stage.blocks = stage.blocks[:1]
    return network, inputs


_BUILDS = {
    "efficientnet": (_efficientnet, 128),
    "qwen3": (partial(_text, "qwen3", "CausalLM"), 8),
    "gemma2": (partial(_text, "gemma2", "CausalLM"), 8),
    "gpt_neox": (partial(_text, "gpt_neox", "CausalLM"), 8),
    "bloom": (partial(_text, "bloom", "CausalLM", hidden_size=1024, n_head=16), 8),
    "deberta": (partial(_text, "deberta-v2", "MaskedLM"), 16),
    "convnext": (partial(_images, "convnext_tiny", depths=(1, 1, 1, 1)), 128),
    "swin": (partial(_images, "swin_tiny_patch4_window7_224", depths=(LAYERS,), num_heads=(3,)), 128),
    "mixer": (_mixer, 128),
    "poolformer": (_poolformer, 128),
}
FAMILIES = {f"{name}_train": Model(build, batch, train=True) for name, (build, batch) in _BUILDS.items()}
