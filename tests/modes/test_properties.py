"""Random calls agree with torch.einsum and plain torch, in values and gradients, on every path."""

import functools

import pytest
import torch

from fxfuse import modes
from tests.modes.problems import DTYPES, FLOATS, KINDS, check, problem
from tests.support.agree import STRICT, watching

KERNELS = {"interpret": True, "on_error": "raise"}
FUSIBLE = [*FLOATS, *FLOATS, torch.int64, torch.int8, torch.bool]


def seeds(quick, long):
    return [range(quick), pytest.param(range(quick, long), marks=pytest.mark.sweep)]


def assert_the_rest_is_generated(built, case):
    unfused = case.kind == "contract" and case.keywords.get("alpha") == 0  # as a matmul, by plain torch
    assert built.kernels or built.eager_calls or unfused, case
    expected = {"mm", "bmm", "addmm", "baddbmm", "new_empty", "diagonal_backward"}
    if any(0 in x.stride() for x in case.tensors):
        expected.add("clone")  # no kernel writes an expanded copy
    assert set(built.eager_calls) <= expected, (case, built.eager_calls)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("some", seeds(150, 3000), ids=str)
def test_the_cpu_path(kind, some):
    for seed in some:
        case = problem(kind, seed)
        check(case, case.call)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("some", seeds(6, 150), ids=str)
def test_generated_kernels(kind, some, device):
    for seed in some:
        modes.cache_clear()
        case = problem(kind, seed, device, FUSIBLE, empty=False)
        with watching() as built:
            check(case, functools.partial(case.call, options=KERNELS))
        assert_the_rest_is_generated(built, case)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("some", seeds(1, 25), ids=str)
def test_inside_torch_compile(kind, some, device):
    for seed in some:
        torch.compiler.reset()
        is_fusible = seed % 3 < 2  # the others may be complex or empty
        case = problem(kind, 100 + seed, device, FUSIBLE if is_fusible else DTYPES, empty=not is_fusible)
        compiled = torch.compile(
            case.call, backend="fxfuse", options=STRICT, fullgraph=True, dynamic=seed % 2 == 1
        )
        with watching() as built:
            check(case, compiled)
        assert built.plans, case
        if is_fusible:
            assert_the_rest_is_generated(built, case)
