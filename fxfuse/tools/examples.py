"""The built-in targets of the `fxfuse` command. Each gives `(model, args)`, with its sizes as keywords."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Example = tuple[Callable[..., Any], tuple[Tensor, ...]]


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        h = x.float()
        h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * h.to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


class Transformer(nn.Module):
    """One Llama-style layer."""

    def __init__(self, width: int) -> None:
        super().__init__()
        linear = lambda before, after: nn.Linear(before, after, bias=False)
        self.norm1, self.qkv, self.out = RMSNorm(width), linear(width, 3 * width), linear(width, width)
        self.norm2, self.up, self.down = RMSNorm(width), linear(width, 6 * width), linear(3 * width, width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, cos.shape[-1])).permute(2, 0, 3, 1, 4)
        h = F.scaled_dot_product_attention(rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        gate, up = self.up(self.norm2(x)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2))
        self.norm1, self.norm2 = nn.BatchNorm2d(channels), nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        h = F.relu(self.norm1(self.conv1(x)))
        return F.relu(self.norm2(self.conv2(h)) + x)


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return F.gelu(x + bias)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), targets)


def _transformer(batch: int = 2, seq: int = 64, width: int = 128) -> Example:
    angles = torch.outer(torch.arange(seq), 1e4 ** -torch.linspace(0, 1, 32)).repeat(1, 2)
    model = Transformer(width)
    return model, (torch.randn(batch, seq, width, requires_grad=True), angles.cos(), angles.sin())


def _resnet(batch: int = 4, channels: int = 16, size: int = 14) -> Example:
    x = torch.randn(batch, channels, size, size).to(memory_format=torch.channels_last)
    return ResidualBlock(channels), (x.requires_grad_(),)


def _bias_gelu(batch: int = 256, width: int = 512) -> Example:
    return bias_gelu, (torch.randn(batch, width, requires_grad=True), torch.randn(width, requires_grad=True))


def _cross_entropy(batch: int = 64, classes: int = 1000) -> Example:
    return cross_entropy, (torch.randn(batch, classes, requires_grad=True), torch.randint(classes, (batch,)))


# Each with its sizes for a GPU. The defaults are a CPU's.
EXAMPLES: dict[str, tuple[Callable[..., Example], dict[str, int]]] = {
    "transformer": (_transformer, {"batch": 8, "seq": 1024, "width": 1024}),
    "resnet": (_resnet, {"batch": 128, "channels": 64, "size": 56}),
    "bias_gelu": (_bias_gelu, {"batch": 16384, "width": 4096}),
    "cross_entropy": (_cross_entropy, {"batch": 4096, "classes": 32768}),
}
