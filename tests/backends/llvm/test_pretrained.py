"""Pretrained models under the default options, at sizes that real inputs have."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.support.agree import assert_same, watching

pytestmark = [pytest.mark.sweep, pytest.mark.pretrained]
MODELS = {
    "distilbert/distilgpt2": "CausalLM",
    "google-bert/bert-base-uncased": "MaskedLM",
    "google/vit-base-patch16-224": "ImageClassification",
    "resnet18.a1_in1k": None,
}
STEPS, RATE = 4, 1e-3


def load(name):
    import timm
    import transformers

    kind = MODELS[name]
    if kind is None:
        return timm.create_model(name, pretrained=True), torch.randn(4, 3, 128, 128)
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=torch.float32)
    return model, torch.randn(1, 3, 224, 224) if "Image" in kind else torch.randint(1000, 2000, (2, 32))


def train(model, x, wrap):
    """The first logits, and each step's loss. Dropout is on."""
    torch.manual_seed(0)
    optimizer, forward = torch.optim.SGD(model.train().parameters(), lr=RATE), wrap(model)
    first, losses = None, []
    for _ in range(STEPS):
        optimizer.zero_grad()
        logits = getattr(out := forward(x), "logits", out).flatten(0, -2)
        first = logits.detach() if first is None else first
        losses.append(F.cross_entropy(logits, torch.arange(len(logits))))
        losses[-1].backward()
        optimizer.step()
    return first, [loss.item() for loss in losses]


@pytest.mark.parametrize("name", MODELS)
def test_a_model_matches_eager_and_trains_like_it(name):
    model, x = load(name)
    compiled = lambda each: torch.compile(each, backend="fxfuse", options={"on_error": "raise"})
    with watching() as built:
        logits, losses = train(copy.deepcopy(model), x, compiled)
    eagers_logits, eagers_losses = train(model, x, lambda each: each)
    assert_same(*({"output": [each], "argument": []} for each in (logits, eagers_logits)), scaled=1e-4)
    assert losses == pytest.approx(eagers_losses, rel=1e-3) and eagers_losses[-1] < eagers_losses[0]
    assert len(built.kernels) > 50
