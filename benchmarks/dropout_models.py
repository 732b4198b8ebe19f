"""The models that are usually trained with dropout, with it. The others of the model set have none."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from benchmarks.models import MODELS, Built, Model

USUAL = 0.1  # in the papers of GPT-2, BERT, ViT and T5


def _with_dropout(build: Callable[[int, bool], Built]) -> Callable[[int, bool], Built]:
    def built(batch: int, tiny: bool) -> Built:
        network, inputs = build(batch, tiny)
        for module in network.modules():
            if isinstance(module, nn.Dropout):
                module.p = USUAL
        return network, inputs

    return built


class _Translator(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, tokens: Tensor) -> Tensor:
        return self.network(tokens, decoder_input_ids=tokens).logits


def t5(batch: int, tiny: bool) -> Built:
    """T5-small's widths, and three layers on each side."""
    import transformers

    config = transformers.T5Config(num_layers=3, dropout_rate=USUAL, use_cache=False)
    network = _Translator(transformers.T5ForConditionalGeneration(config))
    return network, [torch.randint(config.vocab_size, (batch, 512)) for _ in range(2)]


DROPOUT_MODELS = {
    f"{name}@dropout": replace(model, build=_with_dropout(model.build))
    for name, model in MODELS.items()
    if model.train and model.batch > 1 and name.startswith(("gpt2", "bert", "vit"))
} | {"t5_b16_train@dropout": Model(t5, 16, train=True)}
