"""Values on which a sum goes wrong if it is rounded in another place or to a narrower type."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

DOMINANCE = 2.0**10  # a term this much larger than the rest leaves them few of the sum's bits
HEADROOM = 2.0**-8  # factors this small keep a short sum of products of huge values finite


@dataclass(frozen=True)
class Hardship:
    """One of a rule's tensors is singled out, by its position, and the others are made to suit."""

    # "offset": every tensor has a large mean, and this one's is negative.
    # "cancelling": likewise, but this one's changes sign halfway along `dim`.
    # "dominant": this one is far larger than the others.
    # "huge": this one is near overflow.
    kind: Literal["offset", "cancelling", "dominant", "huge"]
    position: int | None = None
    dim: int = 0

    def values(self, shape: Sequence[int], dtype: torch.dtype, position: int, rng: torch.Generator) -> Tensor:
        x = torch.randn(shape, generator=rng, dtype=torch.float64)
        limits, chosen = torch.finfo(dtype), position == self.position
        if self.kind == "dominant":
            return (x * DOMINANCE if chosen else x).to(dtype)
        if self.kind == "huge":
            # All positive: with mixed signs, any order of adding might overflow where another doesn't.
            return ((1 + x.sigmoid()) * (limits.max / 4 if chosen else HEADROOM)).to(dtype)
        x += limits.eps**-0.5  # this mean leaves half of the bits to the spread around it
        if chosen and self.kind == "offset":
            x = -x
        elif chosen:
            along = x.movedim(self.dim, -1)
            along *= (torch.arange(along.shape[-1]) - (along.shape[-1] - 1) / 2).sign()
        return x.to(dtype)


def hardships(ranks: Sequence[int], overflow: bool) -> list[Hardship]:
    """Every one for tensors of these ranks."""
    found = [Hardship("offset")]
    for position, rank in enumerate(ranks):
        found += [Hardship("cancelling", position, dim) for dim in range(rank)]
        found += [Hardship("offset", position), Hardship("dominant", position)]
        found += [Hardship("huge", position)] if overflow else []
    return found
