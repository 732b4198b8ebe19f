"""Inside torch.compile: one graph, fused with its neighbours, and the plan that `explain` shows."""

import math

import pytest
import torch
from torch.testing import assert_close

import fxfuse
from fxfuse import modes
from tests.frontend.rewrite.support import meta
from tests.support.agree import assert_agrees, observe

R = torch.randn
EXTENTS = {"i": 1024, "j": 512, "k": 256, "b": 16, "s": 32, "t": 4}


def operands(equation):
    terms, out = equation.split("->")
    return [meta(*(EXTENTS[mode] for mode in term)) for term in terms.split(",")], terms.split(","), out


def contraction(equation, **keywords):
    tensors, (p, q), out = operands(equation)
    return fxfuse.explain(lambda a, b: modes.contract(a, p, b, q, out, **keywords), tensors)


def test_it_fuses_with_its_neighbours_and_a_plan_does_too(device):
    x, y = R(6, 20, device=device, requires_grad=True), R(20, device=device)
    plan = modes.Plan.reduce(modes.Descriptor.of(x, "ij"), "i", "max")

    def fn(x, y):
        shifted = fxfuse.modes.elementwise_binary(
            x.sin(), ("row", "col"), y, ["col"], ("row", "col"), beta=-2
        )
        return (plan(shifted) + modes.contract(shifted, (0, 1), y, (1,), (0,))).relu()

    observe(fn, (x, y))  # on a GPU this compiles plans, which are not to be counted
    assert_agrees(fn, (x, y), options={"fusion_threshold": 2}, launches=2)  # forward and backward


def test_new_sizes_and_factors_need_no_new_graph():
    graphs = []

    def fn(a, b, alpha):
        return modes.contract(a, "bik", b, "kj", "jbi", alpha=alpha)

    def backend(gm, inputs):
        graphs.append(gm)
        return torch._dynamo.lookup_backend("fxfuse")(gm, inputs)

    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=True)
    for n, k, alpha in [(3, 5, 0.5), (40, 2, -2.0), (7, 50, 3.5)]:
        a, b = R(n, n + 1, k), R(k, n + 3)
        assert_close(compiled(a, b, alpha), alpha * torch.einsum("bik,kj->jbi", a, b), rtol=1e-4, atol=1e-4)
    assert len(graphs) == 1


def test_an_error_is_still_a_value_error():
    with pytest.raises(ValueError, match="the output repeats mode 'i'"):
        torch.compile(lambda x: modes.reduce(x, "ij", "ii"), backend="eager")(R(2, 3))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y, z: modes.permute(x, (0, 1)),
        lambda x, y, z: modes.elementwise_binary(x, "ij", y, "j", "ij", "add"),
        lambda x, y, z: modes.elementwise_trinary(x, "ij", y, "j", z, "i", "ji", "add", "mul", gamma=2),
    ],
    ids=["identity", "binary", "trinary"],
)
def test_one_launch_at_the_floor(fn):
    x, y, z = meta(1024, 512), meta(512), meta(1024)
    report = fxfuse.explain(fn, (x, y, z))
    assert (len(report.kernels), report.launches) == (1, 1)
    assert 2 * x.nbytes <= report.bytes_moved <= 2 * x.nbytes + y.nbytes + z.nbytes
    assert all(line.startswith("test_compiled.py") for line in report.kernels[0].lines)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [((4096, 4096), (1, 0)), ((64, 128, 256), (2, 0, 1)), ((16, 8, 32, 16, 8, 32), (4, 2, 5, 0, 3, 1))],
    ids=str,
)
def test_a_permutation_reads_and_writes_whole_vectors(shape, axes):
    pytest.importorskip("triton")
    x = meta(*shape)
    report = fxfuse.explain(lambda x: modes.permute(x, axes), (x,))
    assert (report.launches, report.bytes_moved) == (1, 2 * x.nbytes)
    accesses = [
        line
        for line in report.kernels[0].binary.ptx.splitlines()
        if "ld.global" in line or "st.global" in line
    ]
    assert accesses and all(".v4.b32" in line for line in accesses)


@pytest.mark.parametrize(("out", "op"), [("ki", "max"), ("", "sum"), ("j", "prod")])
def test_a_reduction_takes_at_most_two_launches(out, op):
    x = meta(512, 8, 1024)
    report = fxfuse.explain(lambda x: modes.reduce(x, "ijk", out, op, alpha=2), (x,))
    assert 1 <= len(report.kernels) == report.launches <= 2
    assert report.bytes_moved < x.nbytes * 1.01 + 2 * 512 * 1024 * (out == "ki")


@pytest.mark.parametrize(
    "equation", ["i,j->ij", "ij,ji->ij", "ij,ij->i", "it,tj->ij", "ik,t->it", "it,j->ij"]
)
def test_a_memory_bound_contraction_is_one_kernel(equation):
    report = contraction(equation)
    assert (len(report.kernels), report.launches) == (1, 1)
    if equation != "ik,t->it":  # which reads a row again, from the cache, for each of its results
        sizes = [math.prod(EXTENTS[m] for m in term) for term in equation.replace("->", ",").split(",")]
        assert report.bytes_moved == 2 * sum(sizes)


@pytest.mark.parametrize(
    ("equation", "copies"),
    [("ki,jk->ji", 0), ("ibk,kbj->bji", 0), ("isk,skj->ij", 0), ("bki,ks->bsi", 0), ("sik,ksj->ij", 1)],
)
def test_a_matmul_copies_no_more_than_its_strides_demand(equation, copies):
    report = contraction(equation, alpha=0.5)
    assert ["cuBLAS" in call.reason for call in report.eager_calls] == [True]
    assert len(report.kernels) == copies
