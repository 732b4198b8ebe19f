"""The sorts that have nothing to do, as in the block mask that `flex_attention` makes when given none."""

from typing import Any

import torch
from torch import Tensor

from fxfuse.frontend.decompositions.table import TRIVIAL_DECOMPOSITIONS, decomposes
from fxfuse.ir.symbolic import to_size
from fxfuse.lower.table import need

aten = torch.ops.aten


@decomposes(aten.sort.stable, table=TRIVIAL_DECOMPOSITIONS)
def sort_of_one(x: Tensor, *, dim: int = -1, **_: Any) -> Any:
    need(x.ndim and to_size(x.size(dim)) == 1, "a sort")
    return x, torch.zeros_like(x, dtype=torch.int64)
