"""The recipes of docs/huggingface.md, on a tiny model, give what they give uncompiled."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.support.agree import watching

PAGE = (Path(__file__).parents[1] / "docs" / "huggingface.md").read_text(encoding="utf-8")
START, *BLOCKS = re.findall(r"^```py\n(.*?)^```", PAGE, re.S | re.M)
RECIPES = dict(zip(["lora", "accelerate", "generate", "blocks"], BLOCKS, strict=True))
pytestmark = pytest.mark.sweep


def follow(recipe, layers):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=64, n_positions=32, n_embd=16, n_layer=layers, n_head=2)
    torch.manual_seed(0)
    model, scope = transformers.GPT2LMHeadModel(config).eval(), {}
    with mock.patch.object(transformers.AutoModelForCausalLM, "from_pretrained", return_value=model):
        exec(START + recipe, scope)
    return scope["result"], scope["model"].state_dict(), [each.grad for each in model.parameters()]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_runs_kernels_and_agrees_with_eager(name, tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.chdir(tmp_path)
    layers = 3 if name == "blocks" else 1
    with mock.patch.object(torch.nn.Module, "compile"):
        wanted = follow(RECIPES[name], layers)
    with watching() as built:
        found = follow(RECIPES[name], layers)
    assert built.kernels
    torch.testing.assert_close(found, wanted)
    if name in ("blocks", "generate"):  # a forward and a backward; or the prompt and the later steps
        assert len(built.plans) == 2
