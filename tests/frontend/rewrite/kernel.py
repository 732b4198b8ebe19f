"""A researcher's Triton kernel, and a rule that swaps it in."""

import torch
import triton
import triton.language as tl

from fxfuse import Float, require, rule


@triton.autotune([triton.Config({"BLOCK": 16384}), triton.Config({"BLOCK": 128})], key=["n"])
@triton.jit
def add_relu_kernel(x_ptr, y_ptr, out_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x_ptr + i, i < n) + tl.load(y_ptr + i, i < n)
    tl.store(out_ptr + i, tl.where(total < 0, 0, total), i < n)


def add_relu_rule(launched, overrun=0):
    @rule(lambda x, y: torch.relu(x + y), numerics="exact")
    def my_add_relu(x: Float, y: Float):
        require(x.shape == y.shape and x.dtype == y.dtype)
        x, y = x.contiguous(), y.contiguous()
        out, n = torch.empty_like(x), x.numel()

        def grid(config):
            launched.append(n)
            return (triton.cdiv(n, config["BLOCK"]),)

        add_relu_kernel[grid](x, y, out, n + overrun)
        return out

    return my_add_relu


@triton.jit
def butterfly_kernel(x_ptr, y_ptr, sum_ptr, difference_ptr, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(x_ptr + i, i < n), tl.load(y_ptr + i, i < n)
    tl.store(sum_ptr + i, x + y, i < n)
    tl.store(difference_ptr + i, x - y, i < n)


@rule(lambda x, y: (x + y, x - y), numerics="exact")
def sum_and_difference(x: Float, y: Float):
    require(x.shape == y.shape and x.dtype == y.dtype and x.is_contiguous() and y.is_contiguous())
    results, n = (torch.empty_like(x), torch.empty_like(x)), x.numel()
    butterfly_kernel[(triton.cdiv(n, 128),)](x, y, *results, n, BLOCK=128)
    return results
