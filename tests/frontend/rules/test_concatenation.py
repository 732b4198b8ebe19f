import contextlib

import pytest
import torch

import fxfuse
from tests.frontend.rewrite.support import leaf, meta, rewritten

IN_FLOAT32 = {"aten.mm.dtype"}
CLOSE = {"exact": False, "tolerance": {"rtol": 1e-4, "atol": 1e-3}}


def product(parts, w):
    return torch.cat(parts, 1) @ w


def splits(fn, *args, **keywords):
    return "cat_matmul" in fxfuse.explain(fn, args, **keywords).rewrites


def operands(widths, columns=512, rows=16384, **keywords):
    return [meta(rows, width, **keywords) for width in widths], meta(sum(widths), columns, **keywords)


@pytest.mark.parametrize(
    ("dtype", "numerics", "launches", "traffic"),
    [(torch.bfloat16, "eager", 4, 2.3), (torch.bfloat16, "fast", 3, 1.5), (torch.float32, "eager", 3, 1.5)],
)
def test_the_cat_is_never_built(dtype, numerics, launches, traffic):
    parts, w = operands([2048, 1024, 1024], dtype=dtype)
    report = fxfuse.explain(product, (parts, w), options={"numerics": numerics})
    floor = sum(x.nbytes for x in (*parts, w)) + 16384 * 512 * dtype.itemsize
    assert report.launches == launches and report.bytes_moved <= traffic * floor
    assert report.peak_bytes < sum(x.nbytes for x in parts)
    assert ["mm" in str(call.op) for call in report.eager_calls] == [True] * 3


@pytest.mark.parametrize("rows", [4096, 65536])
def test_the_products_are_added_in_one_kernel_and_still_peak_below_eager(rows):
    args = operands([2048, 1024, 1024], rows=rows, dtype=torch.bfloat16)
    report = fxfuse.explain(product, args)
    assert "cat_matmul" in report.rewrites and len(report.kernels) == 1
    assert report.peak_bytes < fxfuse.explain(product, args, options={"fuse": False}).peak_bytes


def test_it_is_left_alone_where_splitting_loses():
    assert not splits(product, *operands([64, 64], columns=4096))
    assert not splits(product, *operands([256] * 3, columns=8, rows=16))
    assert not splits(product, *operands([2047, 1025]))
    assert not splits(lambda parts, w: product([x.relu() for x in parts], w), *operands([2048, 1024]))
    assert not splits(product, *operands([1024] * 4, columns=1024))


def test_training_computes_each_product_once():
    args = operands([2048, 1024], 128, grad=True)
    report = fxfuse.explain(lambda parts, w: product([x.cumsum(1) for x in parts], w), args, backward=True)
    assert "cat_matmul" in report.rewrites
    assert sum("mm" in call.op for call in report.eager_calls) == 2 + 4
    assert not splits(product, *args, backward=True)  # its backward would need copies of the arguments


@contextlib.contextmanager
def cublas_flag(name, value):
    before = getattr(torch.backends.cuda.matmul, name)
    setattr(torch.backends.cuda.matmul, name, value)
    try:
        yield
    finally:
        setattr(torch.backends.cuda.matmul, name, before)


def matmuls(*args, **keywords):
    return {call.op for call in fxfuse.explain(product, args, **keywords).eager_calls}


def test_only_fast_numerics_round_partial_sums_and_only_where_torch_may():
    fast = {"numerics": "fast"}
    assert matmuls(*operands([1024] * 5, 64)) == IN_FLOAT32
    assert matmuls(*operands([1024] * 5, 64), options=fast) == {"aten.mm.default", "aten.addmm.default"}
    with cublas_flag("allow_bf16_reduced_precision_reduction", False):
        assert matmuls(*operands([1024] * 5, 64), options=fast) == IN_FLOAT32


def test_it_keeps_out_where_torch_has_no_float32_product():
    parts, w = [torch.randn(256, 512) for _ in range(2)], torch.randn(1024, 4)
    why = lambda *args: str(fxfuse.why("cat_matmul", product, args, options={"fuse": False}))
    assert "fired once" in why(parts, w)
    assert "rounded to half precision" in why([x.half() for x in parts], w.half())
    with torch.autocast("cpu"):
        assert "rounded to half precision" in why(parts, w)
    with cublas_flag("allow_fp16_accumulation", True):
        assert not splits(product, *operands([1024] * 2, 64, dtype=torch.float16))


def test_explain_plans_cpu_tensors_with_an_op_that_only_cuda_has():
    parts = [torch.zeros(4096, 1024, dtype=torch.bfloat16)] * 2
    assert matmuls(parts, torch.zeros(2048, 8, dtype=torch.bfloat16)) == IN_FLOAT32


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
    on_intermediates = lambda *args: fn(*(x.sin() for x in args))
    result = rewritten(on_intermediates, leaf(2, 256, 640), leaf(2, 256, 384), leaf(1024, 4), **CLOSE)
    assert any(name.startswith("cat_") for name in result.fired) and "torch.cat(" not in result.code


def test_dynamic_widths_share_one_graph():
    calls = [([leaf(rows, a), leaf(rows, b)], leaf(a + b, 4)) for rows, a, b in ((256, 640, 384), (7, 3, 9))]
    fn = lambda parts, w: product([x.sin() for x in parts], w)
    result = rewritten(fn, *calls[0], calls=calls[1:], dynamic=True, aot=True, **CLOSE)
    assert result.fired == ["cat_matmul"] and len(result.graphs) == 1


def test_parts_that_the_cat_would_promote_or_skip_are_left_alone():
    a, w = leaf(256, 512), torch.randn(1024, 4)
    assert rewritten(product, [a, a], w, **CLOSE).fired == ["cat_matmul"]
    assert rewritten(product, [a, leaf(256, 512, dtype=torch.float16)], w).fired == []
    assert rewritten(product, [a, torch.empty(0), a], w).fired == []
