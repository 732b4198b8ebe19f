"""A right arm with its own random stream passes, and one with another distribution does not."""

import itertools
import math

import numpy
import pytest
import torch
import torch.nn.functional as F

from fxfuse.tools.compare import chance
from tests.tools.random_programs import PROGRAMS, attention, judging, on_another_stream, training_step


def test_the_count_of_orders_is_exact():
    exceptions = [
        sum(low > high for low in lows for high in set(range(9)) - set(lows))
        for lows in itertools.combinations(range(9), 4)
    ]
    for most in range(21):
        assert chance._orders(4, 5, most) == sum(each <= most for each in exceptions)


@pytest.mark.parametrize("draw", ["standard_normal", "standard_cauchy", "exponential"])
def test_rows_of_one_distribution_rarely_differ_whatever_it_is(draw):
    rows = getattr(numpy.random.default_rng(0), draw)(size=(5000, 2, chance.PAIRS, 5))
    assert sum(chance.differ(a, b, 0, 1) for a, b in rows) < len(rows) / 1000


@pytest.mark.parametrize("program", PROGRAMS)
def test_another_stream_is_correct(program):
    torch.manual_seed(0)
    fn, args = program()
    with judging(fn, args) as verdict:
        found = verdict(on_another_stream(fn))
    assert found.correct, found.detail


@pytest.mark.parametrize("program", [training_step, attention, lambda: training_step(torch.bfloat16)])
def test_a_wrong_dropout_rate_is_found(program):
    torch.manual_seed(0)
    fn, args = program()
    with judging(fn, args) as verdict:
        assert "has another distribution" in verdict(on_another_stream(fn, p=0.2)).detail


def test_one_nan_among_random_values_is_found():
    fn = lambda x: F.dropout(x, 0.5)
    with judging(fn, (torch.randn(4096),)) as verdict:
        assert not verdict(lambda x: fn(x).index_fill(0, torch.tensor([7]), math.nan)).correct


def test_a_random_gradient_that_is_only_rounding_noise_is_not_held_against_an_arm():
    fn = lambda x, bias: F.dropout(F.batch_norm(x + bias, None, None, training=True), 0.5)
    precise = lambda x, bias: fn(x.double(), bias.double()).float()
    with judging(fn, (torch.randn(64, 32), torch.randn(32, requires_grad=True)), backward=True) as verdict:
        assert verdict(on_another_stream(precise)).detail == "same distribution"


@pytest.mark.sweep
@pytest.mark.parametrize("program", PROGRAMS)
def test_false_alarms_are_rare(program):
    alarms = []
    for seed in range(500):
        torch.manual_seed(seed)
        fn, args = program()
        with judging(fn, args) as verdict:
            if not (found := verdict(on_another_stream(fn, seed))).correct:
                alarms.append((seed, found.detail))
    assert not alarms
