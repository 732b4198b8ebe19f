"""`hoist_slices`: only the used positions are computed, and nothing else can tell."""

import pytest
import torch
import torch.nn.functional as F

from fxfuse import check_rule, why
from fxfuse.frontend.nodes import value_of
from fxfuse.frontend.rules.slices import HoistSlices
from tests.frontend.rewrite.support import leaf, rewritten
from tests.support.agree import assert_agrees

BATCH, TOKENS, WIDTH = 2, 24, 256


def operands(tokens=TOKENS):
    return leaf(BATCH, tokens, WIDTH), (torch.randn(WIDTH, WIDTH) / 16).requires_grad_()


def rows_multiplied(result):
    """By each matmul and attention that is left, in order."""
    names = ("linear", "matmul", "addmm", "scaled_dot_product_attention")
    calls = [node for node in result.graphs[-1].graph.nodes if getattr(node.target, "__name__", "") in names]
    return [value_of(node).numel() // WIDTH for node in calls]


def run(fn, *args, **keywords):
    return rewritten(fn, *(args or operands()), exact=False, tolerance={"scaled": 1e-5}, **keywords)


def block(x, w):
    return x + F.linear(F.gelu(F.linear(F.layer_norm(x, [WIDTH]), w)), w, w[0])


def attend(x, w, **keywords):
    q, k, v = (F.linear(x, each).unflatten(-1, (4, -1)).transpose(1, 2) for each in (w, w.t(), w * 2))
    q = q + torch.cat([-q[..., 32:], q[..., :32]], -1)
    return F.scaled_dot_product_attention(q, k, v, **keywords).transpose(1, 2).contiguous().view(x.shape)


def merged_rows(x, w):
    return torch.addmm(w[0], x.view(-1, WIDTH), w).tanh().view(x.shape)


def in_place(x, w):
    h = x * 2
    early = h.sum()
    h += F.linear(x, w).relu_()
    return h[:, 3] + early


def gated(x, w):
    gate, up = F.linear(x, w).chunk(2, -1)
    h = F.silu(gate) * up
    return (h / h.pow(2).mean(-1, keepdim=True)).permute(1, 2, 0).select(0, -2)


def other_modes(x, w):
    with torch.no_grad():
        h = F.linear(x, w)
    return F.linear(h, w).narrow(1, -2, 2)


def stochastic_depth(x, w):
    h = F.linear(x, w)
    return (x + h * h.new_empty(BATCH, 1, 1).bernoulli_(0.5).div_(0.5))[:, 0]


WHOLE = BATCH * TOKENS
MASK = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril(2)
CUT = {
    "residual blocks": (lambda x, w: block(block(x, w), w)[:, 0], [2] * 4),
    "two dims": (lambda x, w: block(x, w)[1, -3:], [6, 6]),
    "equal slices": (lambda x, w: (h := block(x, w))[:, -1].sin() + h[:, TOKENS - 1, :].cos(), [2, 2]),
    "columns": (lambda x, w: F.linear(x, w, w[0])[..., 64:96], [WHOLE // 8]),
    "masked queries": (lambda x, w: attend(x, w, attn_mask=MASK)[:, 5:7], [4, WHOLE, WHOLE, 4]),
    "last causal query": (lambda x, w: attend(x, w, is_causal=True)[:, -1], [2, WHOLE, WHOLE, 2]),
    "middle causal query": (
        lambda x, w: (attend(x, w, is_causal=True) @ w)[:, 5],
        [WHOLE, WHOLE, WHOLE, WHOLE, 2],
    ),
    "merged rows": (lambda x, w: merged_rows(x, w)[:, -2:], [4]),
    "dropout": (lambda x, w: (x + F.dropout(F.linear(x, w), 0.5))[:, 1] + torch.rand(WIDTH), [2]),
    "dropout of merged rows": (lambda x, w: F.dropout(x.view(-1, WIDTH) @ w).view(x.shape)[:, 7:9], [4]),
    "stochastic depth": (stochastic_depth, [2]),
    "in place": (in_place, [2]),
    "gated": (gated, [2]),
    "one of several results": (lambda x, w: F.linear(x.unbind()[0].repeat(2, 1), w)[5], [1]),
    "unbound": (lambda x, w: F.linear(torch.stack([x, x]).unbind()[0], w)[:, 5], [2]),
    "stacked": (lambda x, w: torch.stack([x, F.linear(x, w)], 1)[:, :, 5], [2]),
    "interleaved": (lambda x, w: torch.stack([x, F.linear(x, w)], -1).flatten(-2)[:, 5], [2]),
    "other modes": (other_modes, [4, 4]),
}


@pytest.mark.parametrize("name", CUT)
def test_only_the_used_rows_are_multiplied(name):
    fn, rows = CUT[name]
    assert rows_multiplied(run(fn)) == rows


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_passes_check_rule(dtype):
    args = [each.detach().to(dtype).requires_grad_() for each in operands()]
    check = check_rule(HoistSlices, programs=[(fn, args) for fn, _ in CUT.values()])
    assert check.ok and check.cases == len(CUT), check


def written_later(x, w):
    h = F.linear(x, w)
    first = h[:, 0]
    h.mul_(2)
    return first + 1


KEPT = {
    "also returned": lambda x, w: ((h := F.linear(x, w))[:, 0] * 2, h),
    "other slices": lambda x, w: (h := F.linear(x, w))[:, 0] + h[:, 1],
    "returned views that share memory": lambda x, w: ((h := F.linear(x, w))[:, 0], h[:, 0]),
    "written later": written_later,
    "read past its end": lambda x, w: F.linear(x, w)[:, 0].as_strided([2 * WIDTH], [1]) + 1,
    "read through its base": lambda x, w: F.linear(x, w).tanh()[:, 0]._base + 1,
    "mixed along the dim": lambda x, w: F.linear(x, w).softmax(1)[:, 0],
    "normalised along the dim": lambda x, w: F.layer_norm(F.linear(x, w), [TOKENS, WIDTH])[:, 0],
    "reshaped across the dim": lambda x, w: F.linear(x, w).view(BATCH, 16, -1)[:, 0],
    "both factors": lambda x, w: (w @ w)[0],
    "most of it": lambda x, w: F.linear(x, w)[:, 1:],
    "small": lambda x, w: F.linear(x[:, :4], w)[:, 0],
}


@pytest.mark.parametrize("name", KEPT)
def test_it_keeps_out(name):
    assert "hoist_slices" not in run(KEPT[name]).fired


@pytest.mark.parametrize(
    ("name", "reason"), [("small", "no large matmul"), ("also returned", "all of h is needed")]
)
def test_why_says_what_stopped_it(name, reason):
    assert reason in repr(why("hoist_slices", KEPT[name], operands()))


def test_one_graph_serves_every_length():
    fn = lambda x, w: F.dropout(merged_rows(attend(x, w, is_causal=True), w))[:, -1]
    x, w = operands()
    torch._dynamo.mark_dynamic(x, 1)
    result = run(fn, x, w, calls=[operands(31)])
    assert len(result.graphs) == 1 and rows_multiplied(result)[-2:] == [2, 2]


def test_a_returned_slice_has_eagers_strides_through_the_whole_backend(device):
    x, w = (each.detach().to(device).requires_grad_() for each in operands())
    fn = lambda x, w: (x + F.linear(F.layer_norm(x, [WIDTH]), w))[:, -1]
    assert "hoist_slices" in run(fn).fired
    assert_agrees(fn, (x, w), eager=["mm"], scaled=1e-5)
