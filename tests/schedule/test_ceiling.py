"""Fusion never takes more memory than the same ops do one by one."""

import math
import random
from unittest import mock

import pytest
import torch

import fxfuse
from fxfuse.schedule import ceiling
from tests.fuzz.programs import generate
from tests.support.agree import assert_agrees


def two_results_of_one_temporary(x):
    y = (x @ x).float()
    return y, y.clamp(-1, 1)


def two_kernels_of_one_launch(x):
    return (x @ x).float() + 1, x.float() + 1


def a_draw_that_eager_frees(x):
    y = x.double() * (torch.rand(x.shape, device=x.device) < 0.5)
    return y, y.clamp(-1, 1)


PROGRAMS = [two_results_of_one_temporary, two_kernels_of_one_launch, a_draw_that_eager_frees]


def peak(fn, args, backward=False, **options):
    return fxfuse.explain(fn, args, backward=backward, options=options).peak_bytes


@pytest.mark.parametrize("fn", PROGRAMS)
def test_a_plan_is_fused_less_where_it_would_take_more_memory(fn):
    args = (torch.empty(8192, 8192, dtype=torch.bfloat16, device="meta"),)
    as_fused = peak(fn, args, policy=lambda candidate: candidate.default)
    assert peak(fn, args) <= peak(fn, args, fuse=False) < as_fused


@pytest.mark.parametrize("fn", PROGRAMS)
def test_such_a_plan_gives_eagers_values(fn, device):
    x = torch.randint(-2, 3, (32, 32), device=device).bfloat16()
    with mock.patch.object(ceiling, "SLACK_BYTES", 0):
        assert len(assert_agrees(fn, (x,), exact=True, eager={"mm", "rand"}).kernels) > 1


def enlarged(program):
    """Its arguments on the meta device, with about 16 million elements."""
    shape = program.shapes[0]
    factor = 2 ** round(math.log2(2**24 / math.prod(shape)) / max(sum(size > 1 for size in shape), 1))
    scope = {"torch": torch, "new": lambda sizes, dtype: torch.empty(sizes, dtype=dtype, device="meta")}
    scope |= {name: size * factor if size > 1 else 1 for name, size in zip("pqr", shape)}
    for n, source in enumerate(program.arguments):
        scope[f"v{n}"] = eval(source, scope)
    return [scope[f"v{n}"] for n in range(len(program.arguments))]


@pytest.mark.sweep
@pytest.mark.parametrize("batch", range(4))
def test_random_programs_stay_under_their_unfused_peak(batch):
    planned = 0
    for seed in range(250 * batch, 250 * (batch + 1)):
        program = generate(random.Random(seed))
        # The first two would make thousands of views. An unfused plan leaves out dropout's change of layout.
        if program.refused or any(word in program.source for word in ("unbind", ".split(", "dropout")):
            continue
        try:
            fn, args = program.function(), enlarged(program)
            backward = any(x.requires_grad for x in fn(*enlarged(program)))
            unfused = peak(fn, args, backward, fuse=False)
        except Exception:  # it depends on its sizes or on values
            continue
        slack = max(unfused // ceiling.SLACK_SHARE, ceiling.SLACK_BYTES)
        assert peak(fn, args, backward, on_error="raise") <= unfused + slack, program
        planned += 1
    assert planned > 150
