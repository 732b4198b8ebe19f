"""The schedules of large tensors, and a device-side assert."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_map_only

import fxfuse
from benchmarks.targets import is_library_call
from benchmarks.workloads import SIZES, WORKLOADS, build
from fxfuse.ir.launches import Launch
from tests.support.agree import tensors, watching

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
OPTIONS = {"on_error": "raise"}


def schedule(programs):
    """The kinds of tile that they use."""
    launches = (each for program in programs for each in program.commands if isinstance(each, Launch))
    return {
        (launch.warps, tiled.kernel.partial, tiled.tabled, *((dim.role, dim.block) for dim in tiled.dims))
        for launch in launches
        for tiled in launch.members
    }


def planned(workload):
    return schedule(fxfuse.explain(workload.fn, workload.inputs, backward=workload.train).programs)


def shrunk(name, sizes, times):
    """The workload with fewer rows, sequences and images. Rows keep their length, and odd counts stay odd."""
    fewer = lambda count, times=times: max(count // times, 1) | count & 1
    batch = max(sizes.batch // times, 1)
    changes = {
        "rows": fewer(sizes.rows),
        "images": fewer(sizes.images),
        "repeats": max(fewer(sizes.repeats), 5),
    }
    if name != "llama_decode":  # whose sequence is its cache
        changes |= {"batch": batch, "seq": fewer(sizes.seq, max(times * batch // sizes.batch, 1))}
    return build(replace(sizes, **changes))[name]


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_is_right_in_its_full_size_schedule(name):
    """At the smallest size that has the same tiles, so that several workers fit a GPU's memory."""
    full = planned(WORKLOADS[name])
    smaller = (shrunk(name, SIZES["large"], times) for times in (32, 16, 8, 4, 2))
    # With fewer rows a loss would be summed otherwise. A looped row's length makes no difference.
    shorter = build(replace(SIZES["large"], vocab=SIZES["large"].vocab // 16))[name]
    smaller = [shorter] if name.startswith("cross_entropy") else smaller
    workload = next((each for each in smaller if planned(each) == full), WORKLOADS[name])
    assert_as_close_to_float32_as_eager(workload, has_kernels=bool(full))


@pytest.mark.parametrize(
    "name", [name for name in WORKLOADS if not name.startswith(("llama", "bert", "small"))]
)
def test_a_workload_is_right_at_sizes_that_divide_nothing(name):
    workload = shrunk(name, SIZES["odd"], 32)
    # A dropout fuses only if its size is a multiple of 4. So small a product keeps its lone cat.
    eager_ops = {"dropout_layernorm_train": {"native_dropout"}, "cat_matmul": {"cat"}}.get(name, ())
    assert_as_close_to_float32_as_eager(workload, bool(planned(workload)), eager_ops)


def assert_as_close_to_float32_as_eager(workload, has_kernels, eager_ops=()):
    def forward(fn, widen=False):
        torch.manual_seed(0)
        wide = lambda x: x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x
        args = workload.real_inputs("cuda")
        args = tree_map_only(torch.Tensor, wide, args) if widen else args
        return tensors(fn(*args)), tensors(args)

    def finish(outputs, args):
        if not workload.train:
            return outputs + args
        given = [seed.to(x.dtype) for seed, x in zip(seeds, outputs)]
        return (
            outputs + args + list(torch.autograd.grad(outputs, [x for x in args if x.requires_grad], given))
        )

    torch.compiler.reset()
    with watching() as built:
        ours = forward(torch.compile(workload.fn, backend="fxfuse", options=OPTIONS))
    assert built.plans and bool(built.kernels) == has_kernels
    expected = lambda op, reason: is_library_call(op) or "accumulating" in reason or op in eager_ops
    assert all(expected(*call) for call in built.eager_calls.items()), built.eager_calls
    exact = forward(workload.fn, widen=True)
    # A ReLU's gradient jumps where a last bit puts its operand on the other side of zero.
    at_kink = lambda a, b: ((a == 0) != (b == 0)) & ((a - b).abs() < 1e-5)
    pairs = zip(ours[0], exact[0]) if workload.train else ()
    seeds = [torch.randn_like(a).masked_fill_(at_kink(a.detach(), b.detach()), 0) for a, b in pairs]
    for got, eager, want in zip(finish(*ours), finish(*forward(workload.fn)), finish(*exact), strict=True):
        error, allowed = ((each.detach().float() - want.detach().float()).norm() for each in (got, eager))
        assert got.dtype == eager.dtype and error <= 2 * allowed + 1e-5 * want.detach().float().norm()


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
    script = "import tests.support.fake_cuda" * ("tests.support.fake_cuda" in sys.modules)
    script += """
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
