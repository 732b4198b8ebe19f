"""Random mixtures of views, writes and rewritable ops must come out as in eager, bit for bit."""

import random

import pytest
import torch
import torch.nn.functional as F

from fxfuse import rule
from tests.frontend.rewrite.support import rewritten
from tests.support.agree import observe

STEPS = [
    *["{a} * 1", "{a} - 0", "{a} / 4", "{a} ** 2", "-{a}", "{a}.neg().neg()", "{a} + {b}", "{a} * {b}"],
    *["{a}.relu()", "{a}.abs()", "{a}.clone()", "{a}.double().float()", "{a}.float()", "{a}.detach()"],
    *["{a}.t()", "{a}.t().t()", "{a}.contiguous()", "{a}[:]", "{a}[:1].expand(4, 4)", "{a}.flip(0)"],
    *["{a}.reshape(2, 8).reshape(4, 4)", "torch.cat({a}.split(2, 1), 1)", "torch.cat([{a}, {b}], 1)[:, 4:]"],
    *[
        "torch.cat([{a}, {b}])[:4]",
        "torch.ones(4, 4) * 3",
        "F.dropout({a}, 0.5)",
        "F.dropout({a}, 0.5, False)",
        "torch.rand(4, 4)",
    ],
    *["{a}.add_(1)", "{a}.mul_(1)", "{a}.pow_(2)", "{a}.relu_()", "{a}.neg_()", "{a}.mul_({b})"],
    *["({a}[0].sub_(2), {a})[1]", "{a}.copy_({b} + 1)", "without_grad({a})"],
]
RULES = [
    rule(lambda x: x.relu().relu(), numerics="exact", name="relu_twice")(lambda x: x.relu()),
    rule(lambda x: x.clone(), numerics="exact", name="no_clone")(lambda x: x),
    rule(lambda x: x[:], numerics="exact", name="copy_view")(lambda x: x.clone()),
    rule(lambda x: x.flip(0), numerics="exact", name="by_columns")(lambda x: x.t().contiguous().flip(1).t()),
    rule(lambda x: x.neg().abs(), numerics="exact", name="abs_neg", keep_gradient=True)(lambda x: x.abs()),
]


def without_grad(x):
    with torch.no_grad():
        return x * 1


def arguments(seed):
    values = torch.randint(-3, 4, (3, 4, 4), generator=torch.Generator().manual_seed(seed)).float()
    return values[0].clone(), values[1].t().clone(), values[2].clone().requires_grad_(seed % 2 == 0)


def program(seed):
    """Source and function. A step that eager refuses is left out."""
    rng, lines = random.Random(seed), []
    source = function = None
    for _ in range(14):
        names = ["x", "y", "z"] + [f"v{n}" for n in range(len(lines))]
        pick = lambda names=names: rng.choice(names[-2:] if rng.random() < 0.6 else names)
        step = f"    v{len(lines)} = {rng.choice(STEPS).format(a=pick(), b=pick())}\n"
        outputs = {f"v{len(lines)}", *rng.sample(names, 2)}
        trial = f"def fn(x, y, z):\n{''.join(lines)}{step}    return {', '.join(sorted(outputs))}\n"
        scope = {"torch": torch, "F": F, "without_grad": without_grad, "__name__": __name__}
        exec(trial, scope)
        try:
            observe(scope["fn"], arguments(seed))
        except RuntimeError:
            continue
        source, function = trial, scope["fn"]
        lines.append(step)
    return source, function


def check(seeds):
    firings = 0
    for seed in seeds:
        source, function = program(seed)
        try:
            firings += len(rewritten(function, *arguments(seed), rules=RULES, verify=seed % 4 == 0).fired)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{source}")
            raise
    assert firings > len(seeds)


def test_a_few():
    check(range(15))


@pytest.mark.sweep
@pytest.mark.parametrize("start", range(0, 2000, 100))
def test_many(start):
    check(range(start, start + 100))
