import pytest
import torch

import fxfuse
from tests.rewrite.support import leaf, meta, rewritten

CLOSE = {"exact": False, "tolerance": {"rtol": 1e-4, "atol": 1e-3}}


def product(parts, w):
    return torch.cat(parts, 1) @ w


def splits(fn, *args, **keywords):
    return "cat_matmul" in fxfuse.explain(fn, args, **keywords).rewrites


def operands(widths, columns=512, rows=16384, **keywords):
    return [meta(rows, width, **keywords) for width in widths], meta(sum(widths), columns, **keywords)


def test_the_cat_is_never_built():
    parts, w = operands([2048, 1024, 1024])
    report = fxfuse.explain(product, (parts, w))
    floor = sum(x.nbytes for x in (*parts, w)) + 16384 * 512 * 2
    assert report.launches == 3 and not report.kernels and report.bytes_moved <= 1.5 * floor
    assert all("mm" in str(call.op) for call in report.eager_calls)


def test_it_is_left_alone_where_splitting_loses():
    assert not splits(product, *operands([64, 64], columns=4096))
    assert not splits(product, *operands([256] * 3, columns=8, rows=16))
    assert not splits(product, *operands([2047, 1025]))
    assert not splits(lambda parts, w: product([x.relu() for x in parts], w), *operands([2048, 1024]))
    assert splits(product, *operands([2048, 1024], grad=True), backward=True)


def test_half_precision_limits_the_parts():
    many = [1024] * 5
    assert not splits(product, *operands(many, 64))
    assert splits(product, *operands(many, 64), options={"numerics": "fast"})
    assert splits(product, *operands(many, 64, dtype=torch.float32))
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    try:
        assert not splits(product, *operands([2048, 1024]))
        assert splits(product, *operands([2048, 1024], dtype=torch.float16))
    finally:
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = True


def test_autocast_counts_as_half_precision():
    parts, w = [torch.randn(256, 512) for _ in range(5)], torch.randn(2560, 4)
    assert fxfuse.why("cat_matmul", product, (parts, w), options={"fuse": False}).fired
    with torch.autocast("cpu"):
        assert "lose accuracy" in str(fxfuse.why("cat_matmul", product, (parts, w), options={"fuse": False}))


def test_four_half_precision_parts_keep_the_promise():
    parts, w = [torch.randn(256, 512).bfloat16() for _ in range(4)], torch.randn(2048, 16).bfloat16()
    assert fxfuse.why("cat_matmul", product, (parts, w), options={"fuse": False}).fired
    ideal = product([x.double() for x in parts], w.double())
    error = lambda fn: (fn(parts, w) - ideal).norm()
    assert error(torch.compile(product, backend="fxfuse")) <= 2 * error(product)


@pytest.mark.parametrize(
    "fn",
    [
        lambda a, b, w: torch.cat([a, b], 2).bmm(w.expand(2, -1, -1)),
        lambda a, b, w: w.t() @ torch.cat([a.mT, b.mT], 1),
        lambda a, b, w: torch.cat([a, b], 2) @ w[:, 0],
        lambda a, b, w: torch.cat([a[0], b[0]], 1).mm(torch.cat([w[:100], w[100:]])),
        lambda a, b, w: torch.einsum("bij,k->bik", torch.cat([a, b], 2), w[0] / 30),
        lambda a, b, w: torch.einsum("k,jk,bij", w[0], w, torch.cat([a, b], 2)),
    ],
)
def test_every_form_of_contraction(fn):
    result = rewritten(fn, leaf(2, 256, 640), leaf(2, 256, 384), leaf(1024, 4), **CLOSE)
    assert any(name.startswith("cat_") for name in result.fired) and "torch.cat(" not in result.code


def test_dynamic_widths_share_one_graph():
    calls = [([leaf(rows, a), leaf(rows, b)], leaf(a + b, 4)) for rows, a, b in ((256, 640, 384), (7, 3, 9))]
    result = rewritten(product, *calls[0], calls=calls[1:], dynamic=True, aot=True, **CLOSE)
    assert result.fired == ["cat_matmul"] and len(result.graphs) == 1


def test_parts_that_the_cat_would_promote_or_skip_are_left_alone():
    a, w = leaf(256, 512), leaf(1024, 4)
    assert rewritten(product, [a, leaf(256, 512, dtype=torch.float16)], w).fired == []
    assert rewritten(product, [a, torch.empty(0), a], w).fired == []
