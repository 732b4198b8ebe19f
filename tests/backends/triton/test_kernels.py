"""What the generated source and its machine code look like."""

import re
import runpy

import pytest
import torch

import fxfuse
from fxfuse.backends.triton.build import build
from fxfuse.ir.index import extent
from fxfuse.ir.layouts import by_stride
from tests.support.agree import STRICT

pytest.importorskip("triton")


def kernel_of(fn, *sizes, dtype=torch.bfloat16):
    (kernel,) = fxfuse.explain(fn, [torch.empty(size, dtype=dtype, device="meta") for size in sizes]).kernels
    return kernel


def code(kernel):
    return re.sub("#.*", "", kernel.source)


def widths(kernel):
    """The bits of each global load and store."""
    accesses = re.findall(r"(?:ld|st)\.global[\w.:]*?(?:\.v(\d))?\.b(\d+)", kernel.binary.ptx)
    return {int(count or 1) * int(bits) for count, bits in accesses}


def test_contiguous_axes_merge_and_an_even_size_needs_no_mask():
    kernel = kernel_of(lambda x, y: x * y + 1, (8, 64, 32, 128), (8, 64, 32, 128))
    assert "row" not in code(kernel) and "_ok" not in code(kernel) and "int64" not in code(kernel)
    assert widths(kernel) == {128} and kernel.grid >= 4 * 132


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64])
def test_a_ragged_size_keeps_wide_accesses(dtype):
    kernel = kernel_of(lambda x: x * x + 1, (1000, 1008), dtype=dtype)
    assert "col_ok" in code(kernel) and widths(kernel) == {128}


def test_an_odd_size_is_narrow_only_in_its_last_program():
    kernel = kernel_of(lambda x: x * x + 1, (1001, 1001))
    assert widths(kernel) == {16, 128} and "if pid < COLS // COL_BLOCK" in code(kernel)


@pytest.mark.parametrize(
    ("fn", "second"),
    [(lambda x, y: x + y.t(), (2048, 4096)), (lambda x, y: x * y + 1, (2048,))],
    ids=["transposed", "broadcast"],
)
def test_transposed_and_broadcast_operands_get_two_dimensional_tiles(fn, second):
    kernel = kernel_of(fn, (4096, 2048), second)
    assert "[:, None]" in code(kernel) and "[None, :]" in code(kernel) and widths(kernel) == {128}


@pytest.mark.parametrize(
    ("size", "order"),
    [((2048, 2048, 4), (1, 0, 2)), ((4, 4, 4096, 4, 4), (4, 3, 2, 1, 0)), ((64, 3, 224, 224), (0, 2, 3, 1))],
)
def test_a_permutation_with_short_axes_reads_and_writes_whole_sectors(size, order):
    report = fxfuse.explain(
        lambda x: x.permute(order).contiguous(), [torch.empty(size, dtype=torch.bfloat16, device="meta")]
    )
    (tiled,) = report.programs[0].commands[0].members
    spans = {}
    for dim in tiled.dims:
        room = dim.block
        for axis in dim.axes[::-1]:
            spans[axis], room = min(room, extent(axis)), max(room // extent(axis), 1)
    for _, address in tiled.kernel.accesses:
        run = 1
        for axis, stride in by_stride(address):
            run *= spans[axis] if stride == run else 1
        assert run * 2 >= 32


def test_a_broadcast_operand_needs_no_shared_memory():
    assert kernel_of(lambda x, y, z: x * y + z, (4096, 2048), (2048,), (4096, 1)).binary.shared == 0


@pytest.mark.parametrize("width", [49, 197, 768])
def test_a_short_row_stays_in_one_warp(width):
    (kernel,) = fxfuse.explain(lambda x: x.softmax(-1), (torch.empty(1 << 16, width, device="meta"),)).kernels
    assert kernel.warps == 1 and "BAR" not in kernel.binary.sass


def test_a_small_tensor_gets_small_blocks_to_fill_the_gpu():
    assert kernel_of(lambda x: x * 2 + 1, (256, 1024)).grid >= 132


def test_indices_widen_only_past_two_to_the_31():
    assert "int64" not in code(kernel_of(lambda x: x * 2 + 1, (2**31 - 2**22,)))
    huge = kernel_of(lambda x, y: x * y + 1, (2**20, 2**12), (2**12,))
    assert (
        "int64" in code(huge) and widths(huge) == {128} and not re.search(r"(div|rem)\.s64", huge.binary.ptx)
    )


def test_dynamic_sizes_keep_wide_accesses_and_narrow_indices():
    x, bias = torch.empty(512, 1024, device="meta"), torch.empty(1024, device="meta")
    torch._dynamo.mark_dynamic(x, (0, 1))
    torch._dynamo.mark_dynamic(bias, 0)
    (kernel,) = fxfuse.explain(lambda x, bias: (x + bias).relu(), (x, bias)).kernels
    assert (
        widths(kernel) == {128}
        and "int64" not in code(kernel)
        and not re.search(r"(div|rem)\.s64", kernel.binary.ptx)
    )


def test_no_multiply_and_add_are_contracted_unless_fast():
    x = torch.empty(4096, device="meta")
    for numerics, contracted in (("eager", False), ("fast", True)):
        (kernel,) = fxfuse.explain(lambda x: x * x + x, (x,), options={"numerics": numerics}).kernels
        assert ("FFMA" in kernel.binary.sass) == contracted


@pytest.mark.parametrize("capability", [80, 100])
def test_other_gpus(capability):
    source = kernel_of(lambda x, y: (x * y - 1).softmax(-1), (64, 768), (768,)).compiled_from
    assert build([source], capability)[0].spills == 0


def test_the_source_of_a_shared_launch_does_not_grow_with_its_tensors():
    def source(count):
        tensors = [torch.empty(64 * n, 64, device="meta") for n in range(1, count)]
        report = fxfuse.explain(lambda xs: torch._foreach_mul_(xs, 0.5), (tensors,))
        assert [call.op for call in report.eager_calls] == ["upload_table"] and report.launches == 2
        assert widths(report.kernels[0]) >= {128}
        return report.kernels[0].source

    assert len(source(200)) <= len(source(10)) + 10


def test_repeated_layers_share_a_binary():
    def layers(x, w):
        for _ in range(5):
            x = (x @ w).tanh() * 2
        return x

    report = fxfuse.explain(layers, [torch.empty(64, 64, device="meta")] * 2)
    assert len(report.kernels) == 5 and len({kernel.compiled_from for kernel in report.kernels}) == 1


def test_the_users_names_and_lines_stay_text(tmp_path):
    path = tmp_path / "a \"b'\né.py"
    source = (
        'def fn(args, torch, lambda_, s0):\n    return args * torch + lambda_ - s0  # """ \\ \x0c {0} ü\n'
    )
    path.write_text(source, encoding="utf-8")
    fn, x = runpy.run_path(str(path))["fn"], torch.randn(4, 5).unbind()
    assert torch.equal(torch.compile(fn, backend="fxfuse", options=STRICT)(*x), fn(*x))
    (kernel,) = fxfuse.explain(fn, x).kernels
    assert [line for line in kernel.source.splitlines() if "ü" in line or "é" in line] == [
        f"    # {line}" for line in kernel.lines
    ]
    (tmp_path / "pasted.py").write_text(kernel.source, encoding="utf-8")
    assert kernel.name in runpy.run_path(str(tmp_path / "pasted.py")) and kernel.spills == 0
