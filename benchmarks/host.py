"""The host's time for one whole call of a compiled function: guards, checks, allocations and launches.

    python -m benchmarks.host

Needs no GPU. Both backends run unchanged on a stand-in for CUDA's libraries (tests/support/driver.py), with
torch's real allocator and launchers. The stand-in returns at once, so the real driver's cost for each launch,
which both would pay, is left out.
"""

import ctypes
import os
import statistics
import tempfile
import timeit

from tabulate import tabulate

from tests.support import driver

ROUNDS = 31
SECONDS = 0.02  # for each function in each round


def main() -> None:
    launches = ctypes.c_uint64.in_dll(driver.install(), "launches")
    import torch

    def one_op(x, weights):
        return x + weights[0]

    def chain(x, weights):
        for i, weight in enumerate(weights):  # each softmax needs all of the one before, so none can fuse
            x = torch.softmax(x * weight, dim=i % 2)
        return x

    backends = {
        "Inductor": {"backend": "inductor", "options": {"compile_threads": 1}},
        "fxfuse": {"backend": "fxfuse", "options": {"on_error": "raise", "fusion_threshold": 1}},
    }
    rows = []
    for name, function, count in [("one op", one_op, 1), ("50 kernels", chain, 50)]:
        x, *weights = (torch.empty(64, 64, device="cuda") for _ in range(1 + count))
        timers, counts = {}, {}
        for label, arguments in backends.items():
            # A code object for each backend, or else each call would first try the other's guards.
            own = type(function)(function.__code__.replace(), globals(), closure=function.__closure__)
            names = {"f": torch.compile(own, fullgraph=True, **arguments), "x": x, "weights": weights}
            timers[label] = timer = timeit.Timer("f(x, weights)", globals=names)
            timer.timeit(3)
            before = launches.value
            timer.timeit(1)
            counts[label] = launches.value - before
        calls = max(1, int(SECONDS * 20 / timer.timeit(20)))
        rounds = [[timer.timeit(calls) / calls * 1e6 for timer in timers.values()] for _ in range(ROUNDS)]
        medians = map(statistics.median, zip(*rounds))
        ratio = statistics.median(ours / theirs for theirs, ours in rounds)
        rows.append([name, *counts.values(), *medians, ratio])
    headers = ["graph", *(f"{b} launches" for b in backends), *(f"{b} µs" for b in backends), "ratio"]
    print(f"torch {torch.__version__}, stand-in driver; medians of {ROUNDS} alternating rounds")
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder
    ):  # Inductor must not remember tunings from a stand-in's clock
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FXFUSE_CACHE_DIR"):
            os.environ[variable] = os.path.join(folder, variable)
        main()
