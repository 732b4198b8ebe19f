"""Which schedule a kernel of full size gets, and that choices follow the hardware's costs."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import fxfuse
from fxfuse.backends.triton.gpu import H100
from fxfuse.backends.triton.tiling.tile import MOST_PER_THREAD
from fxfuse.frontend.rules.costs import COMPOSITES

OPTIONS = {"fusion_threshold": 1}


@pytest.fixture(autouse=True)
def planning_for_an_h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def empty(*size):
    return torch.empty(size, device="meta")


def tiles_of(report):
    return [
        tile for program in report.programs for each in program.launches.values() for tile in each.members
    ]


# For each schedule, a function and the sizes of its arguments.
CASES = {
    "flat": (lambda x: x.relu() * 2, [(4096, 4096)]),
    "broadcast rows": (lambda x, bias: x + bias, [(4096, 4096), (4096,)]),
    "transposed": (lambda x, y: x + y.T, [(4096, 4096), (4096, 4096)]),
    "many rows": (lambda x: x.softmax(-1), [(8192, 768)]),
    "persistent rows": (lambda x: x.softmax(-1), [(8192, 64)]),
    "looped rows": (lambda x: x.softmax(-1), [(1024, 131072)]),
    "persistent columns": (lambda x: x.softmax(0), [(16, 65536)]),
    "looped columns": (lambda x: x.sum(0), [(1024, 262144)]),
    "rows and columns": (lambda x: (x * x.sum(1, keepdim=True), x.sum(0)), [(8192, 1024)]),
}


@pytest.mark.parametrize("schedule", CASES)
def test_a_kernel_gets_the_schedule_that_suits_its_layout(schedule):
    fn, sizes = CASES[schedule]
    tile, *_ = tiles_of(fxfuse.explain(fn, [empty(*size) for size in sizes], options=OPTIONS))
    assert tile.schedule == schedule and tile.elements_per_thread <= MOST_PER_THREAD


@pytest.mark.parametrize(
    ("size", "dim", "schedule"), [((2, 1 << 24), 1, "rows"), ((1 << 17, 256), 0, "columns")]
)
def test_too_few_rows_or_columns_are_split_until_they_fill_the_gpu(size, dim, schedule):
    first, second = tiles_of(fxfuse.explain(lambda x: x.sum(dim), [empty(*size)], options=OPTIONS))
    assert first.kernel.partial and not second.kernel.partial
    assert first.schedule == f"looped {schedule}" and first.programs >= H100.processors


def test_a_contraction_is_fused_only_while_the_hardware_hides_its_terms(monkeypatch):
    def calls():
        report = fxfuse.explain(lambda a, b: torch.einsum("ik,kj->ij", a, b), [empty(512, 4), empty(4, 512)])
        return len(report.kernels), len(report.eager_calls)

    assert calls() == (1, 0)
    monkeypatch.setattr("fxfuse.tools.explain.explain.H100", replace(H100, free_terms=2))
    assert calls() == (0, 1)


def test_the_composite_ops_that_rules_expect_to_fuse_do():
    calls = {
        "to": lambda x: x.to(torch.float16),
        "softmax": lambda x: x.softmax(-1),
        "log_softmax": lambda x: x.log_softmax(-1),
        "layer_norm": lambda x: F.layer_norm(x, [64]),
        "rms_norm": lambda x: F.rms_norm(x, [64]),
        "group_norm": lambda x: F.group_norm(x, 4),
        "gelu": F.gelu,
        "silu": F.silu,
        "glu": F.glu,
        "cross_entropy": lambda x: F.cross_entropy(x, x.argmax(1)),
    }
    assert calls.keys() == COMPOSITES
    report = fxfuse.explain(lambda x: [call(x) for call in calls.values()], [empty(32, 64)])
    assert report.kernels and not report.eager_calls
