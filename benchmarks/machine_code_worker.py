"""The process in which benchmarks/machine_code.py builds Inductor's kernels. It mocks an H100 for good."""

from __future__ import annotations

import math
from typing import Any

from torch._inductor import config
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_heuristics import GridExpr

from benchmarks import sectors
from benchmarks.cases import CASES
from benchmarks.inductor_plan import built_kernels, compile_to_source, tracing
from benchmarks.inductor_wrappers import launches
from benchmarks.mock_h100 import mock_h100
from benchmarks.workers import serve
from fxfuse.backends.triton.triton_compiler import dump, usage


def work(name: str) -> dict[str, Any]:
    """For each launch, all the configurations that Inductor would time."""
    found = []

    def generate(graph: GraphLowering) -> None:
        wrapper = graph.codegen()[0].value
        sizes = {str(name): int(size) for name, size in graph.sizevars.shape_env.backed_var_to_val.items()}
        tuners = built_kernels(wrapper)
        for kernel, arguments in launches(wrapper, sizes):
            found.append(
                [_launch(tuners[kernel], built, arguments) for built in tuners[kernel].compile_results]
            )

    mock_h100()
    with tracing(CASES[name], lambda gm, inputs: compile_to_source(gm, inputs, generate)) as trace:
        trace()
    return {"launches": found}


def _launch(tuner: Any, built: Any, arguments: list[int | None]) -> dict[str, Any]:
    names = [name for name in tuner.triton_meta["signature"] if name not in built.config.kwargs]
    given = dict(zip([*names, *tuner.inductor_meta.get("extra_launcher_args", ())], arguments))
    cubin = built.kernel.asm["cubin"]
    blocks, warps, used = built.config.kwargs, built.config.num_warps, usage(cubin, tuner.fn.__name__)
    grid = GridExpr.from_meta(tuner.inductor_meta, built.config).eval_slow(given)
    programs, shared, tensors = math.prod(grid), built.kernel.metadata.shared, sectors.Tensors()
    values = [
        tensors.address(name) if kind.startswith("*") else int(given[name] or 0)
        for name, kind in tuner.triton_meta["signature"].items()
        if kind != "constexpr"
    ]
    touched, wanted = sectors.count(built.kernel.asm["ptx"], grid, values, shared, tensors)
    if "RSPLIT_SIZE" in blocks:
        trips = blocks["RSPLIT_SIZE"] // blocks["XBLOCK"]
    else:
        trips = -(-given["r0_numel"] // blocks["R0_BLOCK"]) if "R0_BLOCK" in blocks else 1
    if "combo_grid_meta" in tuner.inductor_meta:  # a program runs one of its branches
        programs /= tuner.inductor_meta["combo_grid_meta"]["num_kernels"]
    return {
        "name": tuner.fn.__name__,
        "registers": used["REG"],
        "spills": used["STACK"] // 4,
        "warps": warps,
        "shared": shared,
        "sectors": touched,
        "wanted": wanted,
        "parts": [(dump(cubin, "-sass"), programs * warps * 32, trips)],
    }


if __name__ == "__main__":
    config.use_static_cuda_launcher = False  # which would drop each kernel's PTX
    serve(work)
