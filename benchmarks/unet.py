"""A diffusion-style U-Net: group norms, SiLU, skip concatenations, upsampling and attention."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Residual(nn.Module):
    def __init__(self, before: int, after: int, conditions: int, groups: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(groups, before), nn.Conv2d(before, after, 3, padding=1)
        self.norm2, self.conv2 = nn.GroupNorm(groups, after), nn.Conv2d(after, after, 3, padding=1)
        self.condition = nn.Linear(conditions, after)
        self.skip = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        h = self.conv1(F.silu(self.norm1(x))) + self.condition(F.silu(condition))[:, :, None, None]
        return self.skip(x) + self.conv2(F.silu(self.norm2(h)))


class Attention(nn.Module):
    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.norm = nn.GroupNorm(groups, channels)
        self.qkv, self.out = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        q, k, v = self.qkv(tokens).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return x + self.out(mixed).transpose(1, 2).reshape(x.shape)


class UNet(nn.Module):
    def __init__(self, widths: Sequence[int], groups: int, channels: int = 4) -> None:
        super().__init__()
        top, bottom = widths[0], widths[-1]
        block = lambda before, after: Residual(before, after, top, groups)
        self.condition = nn.Parameter(torch.randn(1, top))  # stands for the embedded time step
        self.first = nn.Conv2d(channels, top, 3, padding=1)
        self.down = nn.ModuleList(block(width, width) for width in widths[:-1])
        self.shrink = nn.ModuleList(nn.Conv2d(a, b, 3, stride=2, padding=1) for a, b in pairwise(widths))
        self.middle, self.attention = block(bottom, bottom), Attention(bottom, groups)
        self.up = nn.ModuleList(block(a + b, b) for a, b in pairwise(widths[::-1]))
        self.last = nn.Sequential(
            nn.GroupNorm(groups, top), nn.SiLU(), nn.Conv2d(top, channels, 3, padding=1)
        )

    def forward(self, x: Tensor) -> Tensor:
        condition, x, skips = self.condition.expand(len(x), -1), self.first(x), []
        for block, shrink in zip(self.down, self.shrink):
            skips.append(block(x, condition))
            x = shrink(skips[-1])
        x = self.attention(self.middle(x, condition))
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1), condition)
        return self.last(x)
