"""Tracing lets many calls through that eager rejects. They must be left to eager, and no others."""

import random

import pytest

from fxfuse.lower.elementwise import ELEMENTWISE
from fxfuse.lower.trial import CPU, traced_error
from tests.lower.calls import ALL_DTYPES, NUMBERS, WILD_NUMBERS, Tensors, draw


@pytest.mark.parametrize("mixed", [False, True], ids=["one dtype", "mixed"])
def test_a_trial_rejects_what_eager_rejects(mixed):
    rng, tensors, wrong, rejected = random.Random(0), Tensors("cpu"), [], 0
    for op in ELEMENTWISE:
        for dtype in ALL_DTYPES:
            call = draw(op, dtype, "cpu", rng, NUMBERS[:3] + WILD_NUMBERS, mixed=mixed)
            eager = call.eager(tensors)
            error = call.apply(lambda *args, op=op, **kwargs: traced_error(op, args, kwargs, CPU), tensors)
            rejected += bool(error)
            if bool(error) != isinstance(eager, Exception) and "ZeroDivision" not in repr(eager):
                wrong.append(f"{call}: {error or eager}")
    assert not wrong, "\n".join(wrong)
    assert rejected > 100
