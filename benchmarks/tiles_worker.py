"""The process in which benchmarks/tiles.py times one case after another."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves

from benchmarks.cases import CASES
from benchmarks.workers import serve
from fxfuse.backend import backend
from fxfuse.backends.triton import autotune

SCALES = (1, 2, 0.5, 4, 0.25)


def survey(name: str) -> dict[str, Any]:
    """Runs the case as `autotune` would, with more candidates, and keeps all their times."""
    launches: dict[Any, dict[str, Any]] = {}

    class Surveyor(autotune.Autotuner):
        scales = tuple(itertools.product(SCALES, SCALES))[1:]

        def choose(self, at: int, grids: list[int], args: Sequence[Any]) -> int:
            candidates = self.candidates[at]
            default = candidates[0].source
            if len(candidates) > 1 and (default, grids[0]) not in launches:
                timed = [(each.source, grid) for each, grid in zip(candidates, grids)]
                times = autotune.timings(timed, args, self.device)
                seconds = {
                    candidates[index].tile: milliseconds / 1e3 for index, milliseconds in times.items()
                }
                launches[default, grids[0]] = {
                    "kernel": default.name,
                    "default": candidates[0].tile,
                    "seconds": seconds,
                }
            return 0

    torch.compiler.reset()
    torch.cuda.empty_cache()
    case = CASES[name]
    fn, args = case.make("cuda")
    compiled = torch.compile(fn, backend=backend, options={"autotune": True, "on_error": "raise"})
    with mock.patch("fxfuse.backends.triton.backend.Autotuner", Surveyor), torch.set_grad_enabled(case.train):
        results = [x for x in tree_leaves(compiled(*args)) if isinstance(x, torch.Tensor) and x.requires_grad]
        torch.autograd.backward(results, list(map(torch.randn_like, results)))
    return {"launches": list(launches.values())}


if __name__ == "__main__":
    serve(survey, restart=lambda result: "error" in result)
