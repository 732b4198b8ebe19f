"""Capture, and the kinds of tensor that a kernel meets."""

import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.support.agree import STRICT, assert_agrees, assert_same, observe, watching


def compiled(fn, **keywords):
    return torch.compile(fn, backend="fxfuse", options=STRICT, **keywords)


def chain(x, bias):
    return torch.relu(x + bias) * x


def test_the_entry_point_needs_no_import_and_loads_no_reporting_library():
    script = """
import sys, torch
x = torch.randn(4)
assert torch.equal(torch.compile(lambda x: x * 2 + 1, backend="fxfuse")(x), x * 2 + 1)
assert "fxfuse.backend" in sys.modules
assert not {"matplotlib", "fxfuse.tools.compare", "fxfuse.backends.triton.triton_compiler"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_forward_and_backward_are_one_kernel_each(device):
    x, y = (torch.randn(9, 33, device=device, requires_grad=True) for _ in range(2))
    assert_agrees(lambda x, y: F.silu(x) * y**2, (x, y), launches=2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(mode, device):
    x, bias = torch.randn(4, 8, device=device, requires_grad=True), torch.randn(8, device=device)
    with mode(), watching() as built:
        got, want = compiled(chain)(x, bias), chain(x, bias)
    assert torch.equal(got, want) and not got.requires_grad and got.is_inference() == want.is_inference()
    assert [plan.program.name for plan in built.plans] == ["inference"] and len(built.kernels) == 1


def test_each_graph_between_breaks_is_compiled(device):
    def fn(x):
        y = (x * 2).sin()
        return (y + 1).relu() if y.sum() > -1e9 else y

    x = torch.randn(7, device=device, requires_grad=True)
    with watching() as built:
        assert_same(observe(compiled(fn), (x,)), observe(fn, (x,)))
    assert [plan.program.name for plan in built.plans].count("backward") == 2 and not built.eager_calls


def test_autocast(device):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8)).to(device)

    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            with torch.autocast(device, torch.bfloat16):
                return self.model(x) * 2

    assert_agrees(Mixed(), (torch.randn(4, 16, device=device),), eager={"addmm", "mm"})


def test_one_graph_and_few_programs_serve_every_size(device):
    def fn(x, w):
        return (torch.cat([x, x * 2], -1) + 1).softmax(-1), (x * w).sum(0)

    make = lambda *size: torch.randn(size, device=device)
    calls = [(make(n, m), make(m)) for n, m in [(5, 9), (7, 11), (3, 16), (40, 24), (9, 13), (2, 200)]]
    torch._dynamo.utils.counters.clear()
    built = assert_agrees(fn, calls, dynamic=True)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1 and len(built.plans) <= 4
    assert all("i64" not in {param.type for param in kernel.source.params} for kernel in built.kernels)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_sizes_that_depend_on_data(count, device):
    def fn(x):
        kept = x[x > 0]
        return (kept * 2 + 1).sin(), (kept * kept).sum(), x.new_ones(kept.size(0), 3) * 4

    x = torch.arange(count - 8.0, count, device=device) + 0.5
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_agrees(fn, (x,), eager={"index", "nonzero"})


def test_a_scalar_read_from_a_tensor(device):
    def fn(x, n):
        k = n.item()
        torch._check(k >= 0)
        torch._check(k <= x.size(0))
        return x.narrow(0, 0, k) * 2 + k

    calls = [(torch.randn(9, 4, device=device), torch.tensor(k)) for k in (3, 0, 9)]
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        assert_agrees(fn, calls, exact=True, eager={"local_scalar_dense"})


def test_python_scalars_and_cpu_scalars(device):
    fn = lambda x, scale, count, rate: (x * scale + count) * rate
    x = torch.randn(40, device=device).bfloat16()
    calls = [(x, torch.tensor(scale), count, 0.5) for scale, count in [(0.7, 2), (1.3, 3), (2.1, 7)]]
    assert_agrees(fn, calls, exact=True)


LAYOUTS = {
    "transposed": lambda x: x[:48, :40].t(),
    "offset": lambda x: x[3:43, 5:53],
    "stepped": lambda x: x[:80:2, :144:3],
    "expanded": lambda x: x[:1, :48].expand(40, 48),
    "overlapping": lambda x: x[0].unfold(0, 48, 2)[:40],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout, device):
    x, y = LAYOUTS[layout](torch.randn(100, 150, device=device)), torch.randn(40, 48, device=device)
    assert_agrees(lambda x, y: (x * y + x, y - x * 2), (x, y), exact=True)


def test_fusion_goes_through_views(device):
    def fn(x):
        a, b = (x + 1).permute(2, 0, 1).chunk(2)
        return (a.flip(1) * b).reshape(4, -1)[:, 1::2].unsqueeze(0).expand(3, -1, -1) - 2

    assert_agrees(fn, (torch.randn(6, 10, 8, device=device),), exact=True, launches=1)


def test_empty_tensors_launch_nothing(device):
    x, empty = torch.randn(4, device=device), torch.empty(0, 4, device=device)
    assert_agrees(lambda x, e: (e * 2 + x, x * 2 + 1), (x, empty), eager={"scale", "add"}, launches=1)


def test_offsets_past_two_to_the_31(device):
    """Only the pages that are touched take memory on the CPU."""
    wide = torch.empty_strided((3, 64), (2**30 + 64, 1), dtype=torch.int8, device=device)
    wide.copy_(torch.arange(192).reshape(3, 64))
    fn = lambda x: (x * 3 + 1, x.add_(1)[2] * 2)
    want = fn(wide.clone())
    with watching() as built:
        got = compiled(fn)(wide)
    assert all(map(torch.equal, got, want)) and wide[2, 0].item() == -127
    assert any("tl.int64" in kernel.source.text for kernel in built.kernels)


@pytest.mark.parametrize(
    ("make", "fn", "reason"),
    [
        (lambda x: x.to(torch.complex64), lambda z: (z * 2 + 1).conj() * z, "complex64|conjugated"),
        (lambda x: x, lambda x: torch.view_as_real(torch.fft.fft(x)).flatten() * 2 + 1, "has no lowering"),
        (lambda x: x, lambda x: x.to(torch.float8_e5m2fnuz).float() * 2 + 1, "float8_e5m2fnuz"),
    ],
)
def test_other_dtypes_stay_eager(make, fn, reason, device):
    x = make(torch.randn(6, device=device))
    with watching() as built:
        assert_same(observe(compiled(fn), (x,)), observe(fn, (x,)))
    assert built.eager_calls and all(re.search(reason, why) for why in built.eager_calls.values())


def test_sparse_and_quantized_tensors_stay_eager():
    x = torch.randn(4, 4)
    sparse = lambda x: (x.relu().to_sparse() * 2).to_dense() + 1
    quantized = lambda x: torch.quantize_per_tensor(x * 2, 0.1, 0, torch.qint8).dequantize() + 1
    for fn in (sparse, quantized):
        assert torch.equal(torch.compile(fn, backend="fxfuse")(x), fn(x))


def test_a_lone_op_stays_eager_unless_a_kernel_should_win(device):
    x = torch.randn(16, 24, device=device)

    def plan(fn, **options):
        with watching() as built:
            assert_same(
                observe(torch.compile(fn, backend="fxfuse", options={"interpret": True, **options}), (x,)),
                observe(fn, (x,)),
            )
        return len(built.kernels), list(built.eager_calls)

    assert plan(lambda x: x.relu()) == (0, ["relu"])
    assert plan(lambda x: x.relu(), fusion_threshold=1) == (1, [])
    assert plan(lambda x: x.relu() + 1) == (1, [])
    assert plan(lambda x: x.relu() + 1, fusion_threshold=3) == (0, ["relu", "add"])
    assert plan(lambda x: x.relu() + 1, fuse=False) == (0, ["relu", "add"])
    assert plan(lambda x: x.sum(0)) == plan(lambda x: x.t().contiguous()) == (1, [])


def test_random_ops_keep_eagers_stream(device):
    def fn(x):
        noise = torch.rand_like(x)
        return F.dropout(x * 2, 0.3) + noise * torch.randn(x.shape, device=x.device), F.dropout(x + 1, 0.5)

    x = torch.randn(6, 50, device=device, requires_grad=True)
    assert_agrees(fn, (x,), exact=True, eager={"rand_like", "randn", "bernoulli", "native_dropout"})


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_dropout_draws_in_the_order_of_memory(mode, device):
    fn = lambda x: F.dropout(x.permute(2, 0, 1), 0.3) * 2
    with mode():
        assert_agrees(
            fn, (torch.randn(3, 4, 5, device=device),), exact=True, eager={"bernoulli", "native_dropout"}
        )


def test_outputs_can_be_written_to_and_saved_ones_are_checked(device):
    x, w = torch.randn(2, 3, 4, device=device, requires_grad=True), torch.randn(4, 4, device=device)
    product, power = compiled(lambda x, w: (x @ w, (x @ w.t()).logcumsumexp(1)))(x, w)
    product.add_(1).sum().backward(retain_graph=True)
    power.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        power.sum().backward()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("mode", ["bicubic", "nearest-exact"])
def test_upsampling_runs_as_eager_does(mode, dynamic):
    fn = lambda x: F.interpolate(x, scale_factor=1.5, mode=mode)
    x = torch.randn(2, 3, 6, 8, requires_grad=True)
    assert_same(
        observe(torch.compile(fn, backend="fxfuse", dynamic=dynamic), (x,)), observe(fn, (x,)), exact=True
    )


def test_an_eager_result_may_keep_a_misaligned_offset(device):
    fn = lambda x: torch.diagonal_scatter(x, x[0]).relu() * 2
    compiled, flat = torch.compile(fn, backend="fxfuse", options=STRICT), torch.randn(65, device=device)
    with watching() as built:
        for x in flat[:64].view(8, 8), flat[1:].view(8, 8):
            assert torch.equal(compiled(x), fn(x))
    assert built.kernels and "diagonal_scatter" in built.eager_calls


@pytest.mark.parametrize(
    "op",
    [
        torch.copysign,
        torch.logaddexp,
        torch.logical_and,
        lambda a, b: a // b,
        lambda a, b: a.div(b, rounding_mode="floor"),
        lambda a, b: 2**a + 1,
        lambda a, b: a.clone().copysign_(b[0]),
        lambda a, b: torch._foreach_add([a, b], [b, b]),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_elementwise_results_take_eagers_layout_from_permuted_operands(op, dynamic, device):
    a, b = torch.randn(5, 1, 4, device=device).permute(2, 1, 0), torch.randn(5, 3, device=device).t()
    assert_agrees(op, (a, b), dynamic=dynamic)


@pytest.mark.parametrize("window", [3, 6])
def test_elementwise_results_take_eagers_layout_from_overlapping_windows(window, device):
    assert_agrees(torch.cosh, (torch.randn(2, 8, device=device).t().unfold(0, window, 1).transpose(0, 1),))
    assert_agrees(torch.cosh, (torch.randn(2, 8, device=device).unfold(1, window, 1).permute(1, 2, 0),))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "scatter",
    [
        lambda base, x: torch.slice_scatter(base, x[:, :2], 1, 1, 3),
        lambda base, x: torch.select_scatter(base, x[0], 0, 2),
        lambda base, x: torch.diagonal_scatter(base, x[0]),
    ],
    ids=["slice", "select", "diagonal"],
)
def test_a_scatter_into_an_expanded_tensor_is_dense(scatter, dynamic, device):
    fn = lambda row, x: scatter(row.expand(5, 5), x) * x
    args = [torch.randn(sizes, device=device, requires_grad=True) for sizes in ((5,), (5, 5))]
    compiled = torch.compile(fn, backend="fxfuse", options=STRICT, dynamic=dynamic)
    assert_same(observe(compiled, args), observe(fn, args))
