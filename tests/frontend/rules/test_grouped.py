"""Grouped queries attend to keys and values that are never repeated."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.frontend.rewrite.support import LIKE_CUDA, rewritten

R = torch.randn
COPIES = ("expand(2, 2, 3", "repeat_interleave")


def repeat(x):
    batch, groups, keys, width = x.shape
    return x[:, :, None, :, :].expand(batch, groups, 3, keys, width).reshape(batch, groups * 3, keys, width)


def attend(q, k, v, mask=None, causal=False):
    return F.scaled_dot_product_attention(q, repeat(k), repeat(v), mask, is_causal=causal)


def operands(rows, dtype=torch.float32, grad=False, keys=9):
    shapes = (2, 6, rows, 8), (2, 2, keys, 8), (2, 2, keys, 8)
    return [R(shape, dtype=dtype, requires_grad=grad) for shape in shapes]


def form(fn, *args, **keywords):
    """How attention is left: with repeated keys, groups that its kernel takes, or folded queries."""
    loose = {"scaled": 2e-2} if args[0].dtype is torch.bfloat16 else None
    code = rewritten(fn, *args, exact=False, tolerance=loose, **keywords).code
    return (
        "repeated" if any(each in code for each in COPIES) else "groups" if "enable_gqa" in code else "folded"
    )


@pytest.mark.parametrize("mask", [None, (2, 1, 1, 9), (3, 9), (1, 6, 1, 9), (2, 6, 3, 9)])
def test_a_few_queries_become_rows_of_their_group(mask):
    assert form(attend, *operands(3, grad=True), mask and R(mask)) == "folded"


def test_on_a_cpu_long_and_causal_queries_go_to_the_kernel_as_groups():
    assert form(attend, *operands(40), R(40, 9) > -1) == "groups"
    assert form(attend, *operands(9, grad=True), None, True) == "groups"
    assert form(attend, *operands(9, torch.bfloat16, grad=True)) == "repeated"


def test_on_cuda_attention_never_falls_to_a_slower_kernel():
    half, cuda = torch.bfloat16, {"target": LIKE_CUDA}
    assert form(attend, *operands(9, half), None, True, **cuda) == "groups"
    assert form(attend, *operands(1, half), R(2, 1, 1, 9) > -1, **cuda) == "folded"
    assert form(attend, *operands(9), None, True, **cuda) == "repeated"


def test_a_function_that_turns_flash_attention_off_keeps_its_kernel():
    def fn(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            return attend(q, k, v, causal=True)

    assert form(fn, *operands(9, torch.bfloat16), target=LIKE_CUDA) == "repeated"


def test_heads_that_are_tiled_and_not_repeated_stay():
    tile = lambda x: x[:, None].expand(2, 3, 2, 9, 8).reshape(2, 6, 9, 8)
    fn = lambda q, k, v: (F.scaled_dot_product_attention(q, tile(k), tile(v)), q @ tile(k).transpose(2, 3))
    assert not {"grouped_attention", "grouped_matmul"} & set(rewritten(fn, *operands(1)).fired)


def test_one_graph_serves_a_growing_cache():
    q, k, v = operands(1)
    for x in (k, v):
        torch._dynamo.mark_dynamic(x, 2)
    result = rewritten(attend, q, k, v, exact=False, calls=[operands(1, keys=14)])
    assert result.fired == ["grouped_attention"]
