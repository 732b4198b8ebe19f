"""Each built-in rule passes `check_rule`, fires somewhere, keeps out somewhere, and is documented."""

import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from fxfuse import check_rule
from fxfuse.frontend.rewrite.definitions import Rule
from fxfuse.frontend.rules import BUILTIN, FREEZING
from tests.frontend.rewrite.support import GPU, LIKE_CUDA, fired, leaf, special

R = torch.randn
HALF, BF16 = torch.float16, torch.bfloat16
FAST = {"numerics": "fast", "exact": False}
CLOSE = {"exact": False, "tolerance": {"rtol": 1e-4, "atol": 1e-3}}
KERNELS = {"target": GPU, **CLOSE}


def join(*parts):
    return torch.cat(parts, -1)


def join_own(*parts):
    """Arguments would have to be copied for the backward, and nothing would be saved."""
    return join(*(x.sin() for x in parts))


def cats():
    return leaf(128, 640), leaf(128, 384), leaf(1024, 4)


def attend(q, k, v):
    return (q @ k.mT * 0.25).softmax(-1) @ v


def grouped():
    return R(1, 6, 2, 8), R(1, 2, 5, 8)


def twice(x):
    return x.t().sin() + x.t().sin()


def after_a_write(x):
    y = x.sin()
    x.add_(1)
    return y + x.sin()


def written_fill(x):
    ones = torch.ones(3)
    ones[0] = 5
    return x + ones * 2


def dead(x):
    x.sin().cos()
    return x + 1


def dead_draw(x):
    torch.rand(3)
    return x + torch.rand(3)


# name: (a function in which it fires, one in which it must not, their arguments, how to run them)
CASES = {
    "square": (lambda x: x**2 + x, lambda x: x**2.0000001, lambda: [special(HALF)], {"aot": True}),
    "cube": (lambda x: x.pow(3.0), lambda x: x.half() ** 3, lambda: [special(BF16)], {}),
    "power_to_reciprocal": (lambda x: x**-1, lambda x: x**-1.5, lambda: [special()], {}),
    "inverse_square": (lambda x: x**-2, lambda x: x.half() ** -2, lambda: [special()], {}),
    "power_to_sqrt": (lambda x: x**0.5, lambda x: x.half() ** 0.5, lambda: [special()], {}),
    "power_to_rsqrt": (
        lambda x: x**-0.5,
        lambda x: (x.half() ** -0.5, x.bfloat16() ** -0.5),
        lambda: [special()],
        {},
    ),
    "divide_by_power_of_two": (
        lambda x: x / -0.25,
        lambda x: (x / 3, x / 0, 2 / x, x / 2.0**-20, x.long() / 2),
        lambda: [special(HALF)],
        {},
    ),
    "divide_by_constant": (lambda x: x / 3, lambda x: x / 0.0, lambda: [leaf(5)], FAST),
    "exp_of_log": (lambda x: x.abs().log().exp(), lambda x: x.long().log().exp(), lambda: [leaf(5)], FAST),
    "log_of_exp": (lambda x: x.exp().log(), lambda x: x.exp().log2(), lambda: [leaf(5)], FAST),
    "neutral_operand": (
        lambda x: (1 * x - 0) / 1.0,
        lambda x: (x + 0, x.long() * 1.0),
        lambda: [special()],
        {},
    ),
    "integer_plus_zero": (lambda x: 0 + x, lambda x: x + 0.0, lambda: [torch.arange(3)], {}),
    "double_negation": (lambda x: torch.neg(-x), lambda x: 0 - torch.neg(x), lambda: [special()], {}),
    "idle_dropout": (
        lambda x: F.dropout(x, 0.5, training=False) + F.dropout(x, 0.0),
        lambda x: F.dropout(x, 0.5),
        lambda: [leaf(9)],
        {},
    ),
    "idle_cast": (lambda x: x.float(), lambda x: x.to(torch.float32, copy=True), lambda: [leaf(3)], {}),
    "lossless_cast": (
        lambda x: x.float().to(BF16),
        lambda x: (x.bfloat16().half(), x.int().half()),
        lambda: [special(HALF)],
        {},
    ),
    "reshape_chain": (
        lambda x: x.view(2, 6).reshape(6, 2),
        lambda x: x.view(torch.int32).view(6, 2),
        lambda: [R(3, 4)],
        {},
    ),
    "permute_chain": (
        lambda x: x.permute(2, 0, 1).transpose(0, -2),
        lambda x: x.mT.flip(0).mT,
        lambda: [leaf(2, 3, 4)],
        {},
    ),
    "slice_of_cat": (
        lambda a, b: join(a, b)[:, 5:-1] * 2,
        lambda a, b: (join(a, b)[:, 2:6] * 2, join(b, a)[:, :2], join(a, a)[:1, :2] * 2),
        lambda: [R(3, 4), R(3, 5)],
        {},
    ),
    "cat_of_split": (
        lambda x: torch.cat(x.split([1, 3], 1), -1),
        lambda x: (torch.cat(x.split(2, 1)[::-1], 1), torch.cat(x.split(2, 1), 0), torch.cat(x.split(1)[1:])),
        lambda: [leaf(3, 4)],
        {},
    ),
    "dead_code": (dead, dead_draw, lambda: [R(3)], {}),
    "constant_folding": (lambda x: x + (torch.ones(3) * 2 - 0.1).half(), written_fill, lambda: [R(3)], {}),
    "common_subexpression": (
        twice,
        lambda x: (
            x.cos(),
            x.cos(),
            torch.rand_like(x) - torch.rand_like(x),
            x * 0.0 + x * -0.0,
            after_a_write(x),
        ),
        lambda: [R(3, 4)],
        {},
    ),
    "cat_matmul": (lambda a, b, w: join_own(a, b) @ w, lambda a, b, w: join_own(a, b).t() @ a, cats, CLOSE),
    "cat_addmm": (
        lambda a, b, w: torch.addmm(w[0], join_own(a, b), w, beta=0.5, alpha=2),
        lambda a, b, w: torch.addmm(w[0], torch.cat([a.sin(), a.cos()]), w[:640]),
        cats,
        CLOSE,
    ),
    "cat_linear": (
        lambda a, b, w: F.linear(join_own(a.view(2, 64, -1), b.view(2, 64, -1)), w.t(), w[0]),
        lambda a, b, w: (F.linear(both := join_own(a, b), w.t()), both),
        cats,
        CLOSE,
    ),
    "cat_einsum": (
        lambda a, b, w: torch.einsum("...j,jk->k...", join_own(a, b), w),
        lambda a, b, w: (
            torch.einsum("ij,jk->j", join_own(a, b), w),
            torch.einsum("jj,jk->k", join_own(*[a[:, :64]] * 2), b),
        ),
        cats,
        CLOSE,
    ),
    "plan_einsum": (
        lambda x, w: torch.einsum("ij,ji->i", x, w),
        lambda x, w: torch.einsum("ij,jk->ik", x, w),
        lambda: [leaf(5, 12), leaf(12, 5)],
        KERNELS,
    ),
    "bias_into_addmm": (
        lambda x, w, b: (b + x @ w).transpose(0, 1),
        lambda x, w, b: ((x @ w + b).mT.relu(), x @ w + b[:1], x.half() @ w.half() + b.half()),
        lambda: [leaf(2, 5, 4), leaf(4, 3), leaf(3)],
        {"target": LIKE_CUDA, **CLOSE},
    ),
    "bias_into_kernel": (
        lambda x, w, b: torch.addmm(b, x, w).relu(),
        lambda x, w, b: (
            torch.addmm(b, x, w),
            b[0].addmm(x, w).relu(),
            b.half().addmm(x.half(), w.half()).relu(),
        ),
        lambda: [leaf(5, 4), leaf(4, 3), leaf(5, 3)],
        KERNELS,
    ),
    "attention": (
        attend,
        lambda q, k, v: ((q @ k.mT).softmax(-2) @ v, attend(q, k[:1], v)),
        lambda: [leaf(2, 3, 5, 8) for _ in range(3)],
        FAST,
    ),
    "hoist_slices": (
        lambda x, w: F.linear(x, w).relu()[-1],
        lambda x, w: F.linear(x, w).cumsum(0)[-1],
        lambda: [leaf(64, 256), leaf(256, 256)],
        CLOSE,
    ),
    "grouped_attention": (
        lambda q, k: F.scaled_dot_product_attention(q, *(x.repeat_interleave(3, 1) for x in (k, -k))),
        lambda q, k: F.scaled_dot_product_attention(q, *(x.repeat(1, 3, 1, 1) for x in (k, -k))),
        grouped,
        CLOSE,
    ),
    "fold_query_groups": (
        lambda q, k: F.scaled_dot_product_attention(q, k, k, enable_gqa=True),
        lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True, enable_gqa=True),
        grouped,
        CLOSE,
    ),
    "grouped_matmul": (
        lambda q, k: q @ k.unsqueeze(2).expand(-1, -1, 3, -1, -1).reshape(1, 6, 5, 8).mT,
        lambda q, k: q[:, :2] @ k.repeat_interleave(3, 2).mT,
        grouped,
        CLOSE,
    ),
}
# These fire only on large tensors. test_logits.py and test_padding.py have their cases.
LARGE = ("chunked_cross_entropy", "pad_matmul")
SLOW_TO_CHECK = (*LARGE, "grouped_attention", "fold_query_groups", "grouped_matmul")
SLOW_TO_CHECK += ("attention", "cat_matmul", "cat_addmm", "cat_einsum", "plan_einsum", "batch_norm_into_conv")
NAMES = [step.name for step in BUILTIN if step.name not in LARGE and step not in FREEZING]


@pytest.mark.parametrize("name", NAMES)
def test_it_fires_and_keeps_out(name):
    fires, keeps_out, make, how = CASES[name]
    assert name in fired(fires, *make(), **how)
    assert name not in fired(keeps_out, *make(), **how)


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(step, id=step.name, marks=[pytest.mark.sweep] * (step.name in SLOW_TO_CHECK))
        for step in BUILTIN
        if isinstance(step, Rule)
    ],
)
def test_it_passes_check_rule(step):
    check = check_rule(step)
    assert check.ok, check


def test_idle_dropout_is_its_argument():
    def fn(x):
        y = x + 1
        first = y.relu() * 1
        F.dropout(y, 0.5, training=False).mul_(3)
        return first, y * 2, F.dropout(x, 0.0)

    assert fired(fn, R(5)).count("idle_dropout") == 2


def test_relaxed_rules_run_only_when_asked_for():
    fn = lambda x: (x / 3, x.log().exp(), x.exp().log(), attend(x, x, x))
    assert fired(fn, leaf(2, 4, 4)) == []


def test_the_reference_lists_each_rule_with_its_class():
    page = (Path(__file__).parents[3] / "docs" / "rules.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*?`) \| (exact|reorder|relaxed) \|", page, re.M)
    listed = {name.strip("`"): numerics for names, numerics in rows for name in names.split(", ")}
    assert listed == {step.name: step.numerics for step in BUILTIN}


def test_values_with_gradients_are_not_merged_and_a_sliced_cat_keeps_its_zero_gradients():
    assert fired(twice, leaf(3, 4)) == []
    assert fired(lambda a, b: join(a, b.sqrt())[:, :2] * 2, leaf(3, 4), leaf(3, 4)) == []
