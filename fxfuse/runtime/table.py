"""Tables of addresses and sizes, for one launch over many tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Table:
    """What an interpreted kernel gets for a table. A tensor stands for its address, and may be accessed."""

    entries: Sequence[int | torch.Tensor]
