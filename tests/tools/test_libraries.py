"""Models by name. Those of `transformers` are folders that hold a tiny configuration."""

import json
import sys

import pytest
import torch

from fxfuse.tools import cli
from fxfuse.tools.loading import factory_of

CPU = torch.device("cpu")
LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
GPT2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "vocab_size": 32, "n_positions": 16}
GPT2 |= {"n_embd": 16, "n_layer": 1, "n_head": 2}
T5 = {"model_type": "t5", "vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}
VIT = {"model_type": "vit", "image_size": 32, **LAYER}
WHISPER = {"model_type": "whisper", "d_model": 12, "encoder_layers": 1, "decoder_layers": 1}
WHISPER |= {"max_source_positions": 8}
CLIP = {"model_type": "clip", "text_config": LAYER, "vision_config": {"image_size": 32, **LAYER}}


@pytest.fixture
def named(tmp_path):
    pytest.importorskip("transformers")

    def target(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return f"hf:{tmp_path}"

    return target


@pytest.mark.parametrize(
    ("config", "sizes", "shapes"),
    [
        (GPT2, {}, {"input_ids": (2, 16)}),
        (T5, {"batch": 3, "seq": 5}, {"input_ids": (3, 5), "decoder_input_ids": (3, 5)}),
        (VIT, {}, {"pixel_values": (2, 3, 32, 32)}),
        (WHISPER, {"seq": 4}, {"input_features": (2, 80, 16), "decoder_input_ids": (2, 4)}),
        (CLIP, {}, {"input_ids": (2, 77), "pixel_values": (2, 3, 32, 32)}),
    ],
)
def test_a_model_gets_the_inputs_that_it_takes(named, config, sizes, shapes):
    model, _, kwargs = factory_of(named(config), CPU, None, True)(pretrained=False, **sizes)
    assert {name: x.shape for name, x in kwargs.items() if torch.is_tensor(x)} == shapes
    assert model.training and model(**kwargs)[0].requires_grad


def test_saved_weights_are_loaded_and_a_repositorys_code_is_never_run(named, tmp_path):
    saved = factory_of(named(GPT2), CPU, None, False)(pretrained=False)[0]
    saved.lm_head.weight.data.fill_(0.25)
    saved.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    model = factory_of(named(GPT2 | own), CPU, None, False)()[0]
    assert type(model) is type(saved) and model.lm_head.weight.eq(0.25).all() and not model.training
    with pytest.raises(ValueError, match="needs code from its repository"):
        factory_of(named({"model_type": "unheard-of"} | own), CPU, None, False)()


@pytest.mark.parametrize(
    ("argument", "said"),
    [
        ("seq=17", "room for 16 tokens"),
        ("batch=0", "above 0"),
        ("size=8", "has no size"),
        ("rows=1", "It takes batch, seq, size, pretrained"),
        ("pretrained=true", "can't load hf:"),
    ],
)
def test_a_bad_request_is_explained(named, capsys, argument, said):
    assert cli.main(["explain", named(GPT2), "--arg", "pretrained=false", "--arg", argument]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.parametrize(("target", "package"), [("hf:gpt2", "transformers"), ("timm:resnet18", "timm")])
def test_a_missing_package_is_named(monkeypatch, capsys, target, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert cli.main(["compare", target]) == 2 and f"pip install {package}" in capsys.readouterr().err


def test_timm_models_take_sizes_and_a_missing_one_is_named():
    pytest.importorskip("timm")
    for name in ("test_resnet", "test_vit"):
        model, (x,), _ = factory_of(f"timm:{name}", CPU, None, False)(batch=3, size=32)
        assert x.shape == (3, 3, 32, 32) and model(x).shape == (3, 1000)
    with pytest.raises(ValueError, match="timm has no model 'resnet19'"):
        factory_of("timm:resnet19", CPU, None, False)()


@pytest.mark.sweep
@pytest.mark.parametrize("command", [["explain"], ["compare", "--backends", "fxfuse", "--budget", "0"]])
def test_the_commands_run_a_named_model_with_its_backward(named, capsys, command):
    assert cli.main([command[0], named(GPT2), *command[1:], "--backward", "--arg", "pretrained=false"]) == 0
    assert "backward" in capsys.readouterr().out
