"""The benchmark workloads: their plans at full size, and their values at a small one."""

import re

import pytest
import torch

import fxfuse
from benchmarks.cases import CASES, select
from benchmarks.targets import TARGETS, is_library_call
from benchmarks.workloads import TINY, WORKLOADS
from fxfuse.backends.triton.build import build
from fxfuse.ir.dtypes import HALVES
from tests.support.agree import STRICT, assert_same, observe, watching
from tests.support.gpus import SMALL, planning_for


@pytest.mark.parametrize(
    "name", [name if name in TARGETS else pytest.param(name, marks=pytest.mark.sweep) for name in WORKLOADS]
)
def test_the_plan_meets_its_target_and_compiles_well(name):
    pytest.importorskip("triton")
    workload = WORKLOADS[name]
    report = fxfuse.explain(workload.fn, workload.inputs, backward=workload.train)
    assert report.launches
    assert all(is_library_call(call.op) or "accumulating" in call.reason for call in report.eager_calls)
    if name in TARGETS:
        assert all(is_library_call(call.op) for call in report.eager_calls)
        launches, traffic = TARGETS[name]
        assert report.launches <= launches and 1 <= report.bytes_moved / workload.floor() <= traffic
    build([kernel.compiled_from for kernel in report.kernels], 90)
    for kernel in report.kernels:
        assert kernel.spills == 0, kernel.source
        assert not re.search(r"\b(div|rem)\.[su]64", kernel.binary.ptx), kernel.source
        if kernel.bytes_moved > 20e6 and not name.startswith("window"):  # its rows of 49 are not aligned
            assert re.search(r"(ld|st)\.global(\.\w+)*\.(v4\.b32|v2\.b64)", kernel.binary.ptx), kernel.source


@pytest.mark.parametrize(
    "name",
    [
        name if name == "groupnorm_silu_train@odd" else pytest.param(name, marks=pytest.mark.sweep)
        for name in select(["variations", "models"])
    ],
)
def test_other_sizes_compile(name):
    """The odd group norm uses a broadcast operand both inside its loop and after it."""
    pytest.importorskip("triton")
    report = fxfuse.explain(*CASES[name].make("meta"), backward=CASES[name].train)
    binaries = build([kernel.compiled_from for kernel in report.kernels], 90)
    assert report.launches and not [binary for binary in binaries if isinstance(binary, Exception)]


@pytest.mark.parametrize("name", TINY)
def test_values_agree_with_eager(name, device):
    """In float32, where adding in another order stays within the usual tolerance."""
    workload = TINY[name]

    def run(fn):
        torch.manual_seed(0)
        widen = lambda x: x.detach().float().requires_grad_(x.requires_grad) if x.dtype in HALVES else x
        return observe(fn, torch.utils._pytree.tree_map(widen, workload.real_inputs(device)))

    with planning_for(SMALL), watching() as built:
        got = run(torch.compile(workload.fn, backend="fxfuse", options=STRICT, fullgraph=True))
    assert_same(got, run(workload.fn), scaled=1e-4)
    assert built.kernels or name in ("cat_matmul", "einsum3")
