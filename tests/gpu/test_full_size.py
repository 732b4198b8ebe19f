"""What only a real GPU can show: the schedules of large tensors, and a device-side assert."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

from benchmarks.workloads import SIZES, build
from tests.support.agree import observe, watching

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
OPTIONS = {"on_error": "raise"}
# Rows keep their length. There are enough to fill the GPU, and few enough for several workers' memory.
FEWER = {"rows": 1024, "batch": 1, "images": 4, "repeats": 2}
CASES = {
    f"{name}@{size}": workload
    for size in ("large", "odd")
    for name, workload in build(replace(SIZES[size], **FEWER)).items()
    if not name.startswith(("llama", "bert"))
}


@pytest.mark.parametrize("name", CASES)
def test_a_workload_is_as_close_to_float32_as_eager_is(name):
    def run(fn, widen=False):
        torch.manual_seed(0)
        wide = lambda x: x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        args = CASES[name].real_inputs("cuda")
        seen = observe(fn, tree_map_only(torch.Tensor, wide, args) if widen else args)
        return [t.detach() for role in seen.values() for t in role]

    fn = CASES[name].fn
    with watching() as built:
        ours = run(torch.compile(fn, backend="fxfuse", options=OPTIONS))
    assert built.plans
    for got, eager, want in zip(ours, run(fn), run(fn, widen=True), strict=True):
        error, allowed = ((each.float() - want).norm() for each in (got, eager))
        assert got.dtype == eager.dtype and error <= 2 * allowed + 1e-5 * want.float().norm()


def test_more_than_two_to_the_31_elements():
    x = torch.ones(2**31 + 4096, dtype=torch.int8, device="cuda")
    x[-1] = 5
    y, total = torch.compile(lambda x: (x * 2 + 1, x.sum()), backend="fxfuse", options=OPTIONS)(x)
    assert (
        total.item() == x.numel() + 4
        and y[-1].item() == 11
        and y[:-1].amin().item() == y[:-1].amax().item() == 3
    )


def test_an_index_out_of_range_is_a_device_side_assert():
    script = """
import torch
from fxfuse.backend import backend
x, index = torch.ones(4, 8, device="cuda"), torch.tensor([1, 4], device="cuda")
print(torch.compile(lambda x, index: x[index] * 2, backend=backend)(x, index).sum().item())
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert (
        result.returncode
        and "device-side assert" in result.stderr
        and "index out of range" in result.stderr + result.stdout
    )
