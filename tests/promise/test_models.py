"""Whole models through generated kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuse
from benchmarks.models import TINY_MODELS
from fxfuse.backends.triton.build import build
from tests.support.agree import assert_same, observe, watching

OPTIONS = {"interpret": True, "on_error": "raise"}
TEXT = "The speed of the memory bus"


def compiled(model):
    return torch.compile(model, backend="fxfuse", options=OPTIONS)


def assert_model_agrees(model, args):
    with watching() as built:
        got = observe(compiled(copy.deepcopy(model)), args)
    assert_same(got, observe(model, args), scaled=1e-4)
    assert len(built.kernels) >= 3
    return built


@pytest.mark.parametrize("name", TINY_MODELS)
def test_small_models(name, device):
    assert_model_agrees(*TINY_MODELS[name].make(device))


class Logits(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, tokens):
        return self.network(tokens, use_cache=False).logits


@pytest.fixture(scope="module")
def gpt2():
    import transformers

    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return transformers.AutoModelForCausalLM.from_pretrained(name), tokenizer(TEXT, return_tensors="pt")


def assert_compiles_without_spills(model, args):
    report = fxfuse.explain(model, args, backward=True)
    build([kernel.compiled_from for kernel in report.kernels], 90)
    assert report.kernels and not [kernel.name for kernel in report.kernels if kernel.spills]


@pytest.mark.sweep
@pytest.mark.pretrained
def test_pretrained_gpt2(gpt2, device):
    model, args = Logits(gpt2[0]).to(device), (gpt2[1].input_ids.to(device),)
    assert len(assert_model_agrees(model, args).kernels) > 30
    assert_compiles_without_spills(model, args)


@pytest.mark.pretrained
def test_greedy_generation_with_a_cache_gives_eagers_text(gpt2, device):
    model, prompt = copy.copy(gpt2[0].to(device)), gpt2[1].to(device)
    generate = lambda: model.generate(**prompt, max_new_tokens=6, do_sample=False, pad_token_id=0)
    want = generate()
    model.forward = compiled(model.forward)
    with watching() as built:
        assert torch.equal(generate(), want)
    assert built.kernels


@pytest.mark.sweep
@pytest.mark.pretrained
@pytest.mark.parametrize("training", [False, True])
def test_pretrained_resnet(training, device):
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).train(training).to(device)
    args = (torch.randn(2, 3, 64, 64, device=device),)
    assert len(assert_model_agrees(model, args).kernels) > 30
    if training:
        assert_compiles_without_spills(model, (torch.randn(2, 3, 224, 224, device=device),))


class Scores(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, x):
        return self.network(x).logits


@pytest.mark.sweep
@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("google-bert/bert-base-uncased", "MaskedLM"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM"),  # Llama's architecture
        ("google/vit-base-patch16-224", "ImageClassification"),
    ],
)
def test_larger_pretrained_models(name, kind, interpreter):
    import transformers

    network = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name, dtype=torch.float32)
    x = torch.randn(1, 3, 224, 224) if "Image" in kind else torch.randint(1000, 2000, (1, 12))
    model = (Logits if kind == "CausalLM" else Scores)(network)
    assert len(assert_model_agrees(model, (x,)).kernels) > 30


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gates, self.out = nn.Embedding(11, 8), nn.Linear(24, 64), nn.Linear(16, 11)

    def forward(self, tokens):
        x, outputs = F.dropout(self.embed(tokens), 0.2), []
        h = c = x.new_zeros(x.size(0), 16)
        for step in range(x.size(1)):
            i, f, z, o = self.gates(torch.cat([x[:, step], h], 1)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * z.tanh()
            outputs.append(h := o.sigmoid() * c.tanh())
        logits = self.out(F.dropout(F.layer_norm(torch.stack(outputs, 1), [16]), 0.1))
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


class Transformer(nn.Module):
    """GPT-2 at a small size, with its dropout."""

    def __init__(self):
        import transformers

        super().__init__()
        sizes = transformers.GPT2Config(vocab_size=11, n_positions=4, n_embd=32, n_layer=2, n_head=2)
        self.network = transformers.GPT2LMHeadModel(sizes)

    def forward(self, tokens):
        logits = self.network(tokens, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), tokens.roll(-1, 1).flatten())


# At the LSTM's rate the transformer is chaotic: eager leaves its own curve if one weight moves by an ulp.
@pytest.mark.parametrize(
    ("network", "rate"), [(Recurrent, 0.03), pytest.param(Transformer, 0.004, marks=pytest.mark.sweep)]
)
def test_training_with_dropout_and_a_compiled_optimizer_follows_eagers_losses(network, rate, device):
    def losses(wrap):
        torch.manual_seed(0)
        model = network().to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=rate)
        forward, step, tokens = wrap(model), wrap(optimizer.step), torch.randint(11, (6, 4), device=device)
        for _ in range(20):
            optimizer.zero_grad()
            (loss := forward(tokens)).backward()
            step()
            yield loss.item()

    with watching() as built:
        got = list(losses(compiled))
    want = list(losses(lambda fn: fn))
    assert got == pytest.approx(want, rel=1e-3) and want[-1] < want[0] / 2
    assert {plan.program.name for plan in built.plans if plan.kernels} == {"forward", "backward", "inference"}
