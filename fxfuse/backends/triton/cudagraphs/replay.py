"""The `cudagraphs` option: which calls of a compiled function are recorded, and which are replayed."""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

import torch

from fxfuse._compat.cuda import current_stream, is_capturing
from fxfuse.backends.triton.cudagraphs.recording import Recording, Uncapturable, check_values
from fxfuse.backends.triton.launch.cuda import on_device
from fxfuse.ir.backend import Boxed

log = logging.getLogger(__name__)

# Budgets, not measurements. Past either, a function records no more, and new kinds of call run normally.
MOST_RECORDINGS = 128  # a block that is compiled once serves every layer, each with its own parameters
MOST_MEMORY = 1 / 8  # of the device's, held by one function's recordings


class Replayed:
    """Wraps `run`, which takes a list of arguments and may clear it, so that repeated calls are replayed.

    `mutated` are the positions that it writes, and `static` those whose address rarely changes. Both are
    used where they lie. Their layouts must follow from the int arguments, as Dynamo's guards ensure.
    """

    def __init__(
        self, run: Boxed, mutated: Sequence[int], static: Sequence[int], device: torch.device
    ) -> None:
        self.run, self.in_place, self.device = run, {*mutated, *static}, device
        self.recordings: dict[Any, Recording] = {}
        self.seen: deque[Any] = deque(maxlen=4 * MOST_RECORDINGS)  # keys of the last unrecorded calls
        # The recordings that replay on one stream never overlap, so they share a pool. They are captured on
        # one side stream too, as the allocator reuses a block only on the stream that captured it.
        self.pools: dict[int, tuple[Any, torch.cuda.Stream]] = {}
        self.reserved = 0  # bytes
        self.open = True  # to more recordings
        self.lock = threading.Lock()  # threads on one stream must not interleave their copies and replays
        self.roles: dict[str, list[int]] | None = None

    def __call__(self, args: list[Any]) -> Sequence[Any]:
        if not (self.open or self.recordings):
            return self.run(args)
        with on_device(self.device.index):
            if is_capturing():  # by the caller, whose graph takes the launches themselves
                return self.run(args)
            try:
                key = self._key(args)
            except Uncapturable as reason:
                self._close(reason)
                return self.run(args)
            if recording := self.recordings.get(key):
                with self.lock, torch.no_grad():
                    results = recording.replay(args)
                args.clear()
                return results
            with self.lock:
                repeated = self.open and key in self.seen
                self.seen.append(key)
            if not repeated:
                return self.run(args)
            # The call comes first. It loads kernels and makes this thread's library handles, which a capture
            # may not do. The capture then runs nothing, so its failure changes no result.
            kept = list(args)
            results = self.run(args)
            with self.lock:
                if self.open and key not in self.recordings:
                    self._record(key, kept, results)
            return results

    def _key(self, args: list[Any]) -> tuple[Any, ...]:
        if self.roles is None:
            check_values(args, self.device, "an argument")
            roles: dict[str, list[int]] = defaultdict(list)
            for i, arg in enumerate(args):
                tensor = isinstance(arg, torch.Tensor)
                roles["number" if not tensor else "in place" if i in self.in_place else "staged"].append(i)
            self.roles = roles
        return (
            current_stream(self.device.index),
            repr([args[i] for i in self.roles["number"]]),  # which tells 0.0 from -0.0
            *[args[i].data_ptr() for i in self.roles["in place"]],
            *[(args[i].shape, args[i].stride()) for i in self.roles["staged"]],
        )

    def _record(self, key: tuple[Any, ...], args: list[Any], results: Sequence[Any]) -> None:
        assert self.roles is not None
        pool = self.pools.get(key[0]) or (torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device))
        before = torch.cuda.memory_reserved(self.device)
        try:
            # Some attention ops give their seed on the CPU, and on the GPU only under capture. Their backward
            # expects the form that goes with its own way of running, so both must run normally.
            check_values(results, self.device, "a result")
            self.recordings[key] = Recording(self.run, args, self.roles["staged"], *pool)
        except Exception as reason:
            return self._close(reason)
        self.pools[key[0]] = pool
        self.reserved += max(0, torch.cuda.memory_reserved(self.device) - before)
        log.debug("recorded CUDA graph %d; they hold %d bytes", len(self.recordings), self.reserved)
        most = MOST_MEMORY * torch.cuda.get_device_properties(self.device).total_memory
        if len(self.recordings) >= MOST_RECORDINGS or self.reserved > most:
            self._close(f"it has {len(self.recordings)} already, which hold {self.reserved >> 20} MiB")

    def _close(self, reason: object) -> None:
        self.open = False
        what = "no further CUDA graph" if self.recordings else "no CUDA graph"
        log.warning("a compiled graph will record %s: %s", what, str(reason))
