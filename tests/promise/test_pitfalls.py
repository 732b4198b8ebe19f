"""The programs in pitfalls.py agree with eager, with and without generated kernels."""

import pytest
import torch

from tests.promise import pitfalls
from tests.support.agree import assert_same, observe, watching

CASES = {
    name.removeprefix("case_"): case for name, case in vars(pitfalls).items() if name.startswith("case_")
}


def check(name, device, options):
    def run(wrap):
        torch.manual_seed(0)
        fn, calls = CASES[name](device)
        fn = wrap(fn)
        return [observe(fn, args) for args in (calls if isinstance(calls, list) else [calls])]

    with watching() as built:
        found = run(lambda fn: torch.compile(fn, backend="fxfuse", fullgraph=True, options=options))
    for got, want in zip(found, run(lambda fn: fn), strict=True):
        assert_same(got, want, exact=getattr(CASES[name], "exact", False))
    return built


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("threshold", [1, 2])
def test_agrees_in_generated_kernels(name, threshold, device):
    built = check(name, device, {"interpret": True, "on_error": "raise", "fusion_threshold": threshold})
    assert built.kernels


@pytest.mark.parametrize("name", CASES)
def test_agrees_on_the_cpu_without_kernels(name):
    built = check(name, "cpu", {"on_error": "raise", "fuse": False})
    assert built.plans and not built.kernels
