"""Tracing lets many calls through that eager rejects. The table must leave those to eager."""

import random

import pytest

from fxfuse.lower.elementwise import ELEMENTWISE
from tests.lower.calls import ALL_DTYPES, NUMBERS, WILD_NUMBERS, Tensors, draw, traced_dtype


@pytest.mark.parametrize("mixed", [False, True], ids=["one dtype", "mixed"])
def test_a_call_that_eager_rejects_is_declined(mixed):
    rng, tensors, accepted, declined = random.Random(0), Tensors("cpu"), [], 0
    for op in ELEMENTWISE:
        for dtype in ALL_DTYPES:
            call = draw(op, dtype, "cpu", rng, NUMBERS[:3] + WILD_NUMBERS, mixed=mixed)
            if isinstance(error := call.eager(tensors), Exception) and (result := traced_dtype(call)):
                if call.refusal(result, "cpu") is None:
                    accepted.append(f"{call}: {error}")
                declined += 1
    assert not accepted, "\n".join(accepted)
    assert declined > 100
