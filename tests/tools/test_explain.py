import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxfuse
from benchmarks.workloads import TINY
from fxfuse.backends.triton.gpu import H100
from fxfuse.backends.triton.interpreter.launch import recording
from tests.support.agree import STRICT, observe, watching
from tests.support.gpus import SMALL, planning_for


def block(x, w, bias):
    hidden = torch.relu(x @ w + bias) * 2
    return hidden.t().renorm(2, 0, 1)


def arguments(device):
    return tuple(torch.ones(size, device=device) for size in [(64, 32), (32, 128), (1, 1)])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_report_lists_kernels_and_eager_calls(device):
    report = fxfuse.explain(block, arguments(device))
    (kernel,) = report.kernels
    assert kernel.ops == ("add", "relu", "mul") and "@triton.jit" in kernel.source
    assert "test_explain.py:15  hidden = torch.relu(x @ w + bias) * 2" in kernel.source
    assert [(call.op, call.reason) for call in report.eager_calls] == [
        ("aten.mm.default", "a matmul: cuBLAS is the right tool"),
        ("aten.renorm.default", "has no lowering"),
    ]
    hidden = 64 * 128 * 4
    assert report.launches == 3 and report.peak_bytes == 2 * hidden
    assert report.bytes_moved == (64 * 32 + 32 * 128 + 1) * 4 + 5 * hidden
    assert all(
        text in str(report) for text in (kernel.name, "renorm", "no lowering", "test_explain.py:16", "H100")
    )
    assert all(text in str(report.program) for text in ("launch add relu scale", "call mm", str(hidden)))


def test_registers_and_spills_compile_on_demand():
    pytest.importorskip("triton")
    (kernel,) = fxfuse.explain(block, arguments("meta")).kernels
    assert 8 <= kernel.registers <= 64 and kernel.spills == 0


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_attention_and_dropout_appear_as_on_cuda(device, dtype, dropout):
    q = torch.ones(2, 4, 16, 32, device=device, dtype=dtype, requires_grad=True)
    fn = lambda q: F.dropout(F.scaled_dot_product_attention(q, q * 2 + 1, q, dropout_p=dropout), dropout)
    report = fxfuse.explain(fn, (q,), backward=True)
    ops = [call.op for call in report.eager_calls]
    attention = "flash" if dtype == torch.bfloat16 else "efficient"
    assert [op for op in ops if "attention" in op] == [
        f"aten._scaled_dot_product_{attention}_attention{suffix}.default" for suffix in ("", "_backward")
    ]
    assert len(ops) == 2 and any("philox(" in each.source for each in report.kernels) == bool(dropout)


def test_a_convolution_keeps_channels_last_as_on_cuda():
    x, w = (torch.empty(size, device="meta") for size in [(8, 64, 32, 32), (64, 64, 1, 1)])
    x = x.contiguous(memory_format=torch.channels_last)
    (kernel,) = fxfuse.explain(lambda x, w: (torch.conv2d(x, w) + x).relu(), (x, w)).kernels
    assert "ROW_BLOCK" not in kernel.source


def test_every_graph_is_covered_and_keywords_are_passed():
    def fn(x, *, scale):
        y = x.sin() * scale
        return y.exp() + 1 if y.sum() > 0 else y

    report = fxfuse.explain(fn, (torch.ones(8, requires_grad=True),), {"scale": 2.0}, backward=True)
    assert [program.name for program in report.programs] == ["forward"] * 2 + ["backward"] * 2


def test_it_changes_neither_its_arguments_nor_other_compiled_functions():
    model, x = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True)), torch.randn(5, 4)
    counter = torch.zeros(3)

    def fn(x):
        counter.add_(1)
        return model(x.mul_(2))

    others = [torch.randn(rows, 4) for rows in range(6, 15)]  # past Dynamo's limit on recompiles
    before, state = [t.clone() for t in (x, counter, *model.buffers())], torch.get_rng_state()
    assert all(fxfuse.explain(fn, (each,), backward=True).kernels for each in (x, *others))
    assert all(map(torch.equal, before, (x, counter, *model.buffers()))) and torch.equal(
        state, torch.get_rng_state()
    )
    assert all(weight.grad is None for weight in model.parameters())
    with watching() as built:
        torch.compile(fn, backend="fxfuse")(x)
    assert [plan.program.name for plan in built.plans] == ["forward", "backward"]
    assert not any(plan.program.graph.symbol_bindings for plan in built.plans)


def test_options_and_rewrites():
    x = torch.ones(8, requires_grad=True)
    square = lambda x: x**2 + 1
    assert fxfuse.explain(square, (x,), backward=True).rewrites
    unfused = fxfuse.explain(square, (x,), options={"fuse": False})
    assert not unfused.kernels and len(unfused.eager_calls) == 2
    with pytest.raises(ValueError, match="unknown option"):
        fxfuse.explain(square, (x,), options={"fusion": True})
    with pytest.raises(ValueError, match="no output needs a gradient"):
        fxfuse.explain(square, (x.detach(),), backward=True)


def test_it_says_why_neighbours_stay_apart():
    x = torch.empty(512, 512, device="meta")
    assert "a barrier stands between them" in str(
        fxfuse.explain(lambda x: fxfuse.barrier(x.sin()).cos(), (x,))
    )
    assert "stays apart from" in str(fxfuse.explain(lambda x: (x - x.mean(0)).softmax(1), (x,)))


COUNTED = "bias_gelu_train swiglu_packed_train lstm_cell_train layernorm_train box_iou transposed_add"


@pytest.mark.parametrize("name", [*COUNTED.split(), "softmax_128k", "batchnorm_relu_train"])
@pytest.mark.parametrize("gpu", [H100, SMALL], ids=lambda gpu: gpu.name)
def test_bytes_moved_is_what_the_interpreter_loads_and_stores(name, gpu, interpreter):
    workload = TINY[name]
    args = workload.real_inputs()
    with planning_for(gpu), watching() as built, recording() as launches:
        observe(torch.compile(workload.fn, backend="fxfuse", options=STRICT), args)
    moved = [launch.loaded_bytes + launch.stored_bytes for launch in launches]
    assert moved and moved == [kernel.bytes_moved for kernel in built.kernels]
    if gpu is H100:
        assert fxfuse.explain(workload.fn, args, backward=workload.train).bytes_moved == sum(moved)
