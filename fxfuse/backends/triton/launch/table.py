"""Tables of addresses and sizes, for one launch over many tensors."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fxfuse._compat.cuda import is_capturing, unobserved


@dataclass(frozen=True)
class TensorTable:
    """What an interpreted kernel gets for a table. A tensor stands for its address, and may be accessed."""

    entries: Sequence[int | torch.Tensor]


class PointerTable(threading.local):
    """The device array of int64 for one launch in a program.

    Each thread keeps its own array for each stream, and a changed array is a new one. So when an array is
    dropped, its last launch is already queued on the stream that allocated it, which makes reuse safe.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.uploaded: dict[int, tuple[tuple[int, ...] | None, int, torch.Tensor]] = {}

    def address(self, stream: int, values: tuple[int, ...]) -> int:
        """Valid for launches on `stream`, which must be the current one, until this thread's next call."""
        # A CUDA graph must own its array, so it records an upload that no other launch may count on.
        # torch keeps pinned memory that a capture has used for as long as the graph lives.
        capturing = is_capturing()
        last = self.uploaded.get(stream)
        if capturing or last is None or last[0] != values:
            with unobserved():
                host = torch.empty(len(values), dtype=torch.int64, device="cpu", pin_memory=True)
                host.numpy()[:] = values
                array = host.to(self.device, non_blocking=True)
            last = self.uploaded[stream] = None if capturing else values, array.data_ptr(), array
        return last[1]
