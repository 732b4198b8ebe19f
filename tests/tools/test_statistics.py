import numpy

from fxfuse.tools.compare.statistics import median, ratio


def timings(generator, rounds, scale=1.0):
    """Skewed, with outliers, as real ones are."""
    return scale * generator.lognormal(0, 0.2, rounds) * generator.choice([1, 5], rounds, p=[0.9, 0.1])


def test_identical_arms_are_no_different_and_a_planted_slowdown_is_found():
    generator = numpy.random.default_rng(0)
    verdict = lambda rounds, scale: (
        ratio(timings(generator, rounds), timings(generator, rounds, scale)).verdict
    )
    assert sum(verdict(12, 1) != "no difference" for _ in range(200)) <= 2
    assert {verdict(200, 1) for _ in range(20)} == {"no difference"}
    assert {verdict(200, 1.25) for _ in range(20)} == {"slower"}
    assert {verdict(200, 0.8) for _ in range(20)} == {"faster"}


def test_a_steady_gap_of_two_percent_is_no_difference():
    assert ratio([1.02] * 100, [1.0] * 100).verdict == "no difference"


def test_drift_that_both_arms_share_does_not_hide_a_difference():
    drift = numpy.linspace(1, 3, 30)
    assert ratio(drift * 1.1, drift).verdict == "faster"


def test_the_interval_holds_the_true_median():
    generator = numpy.random.default_rng(1)
    estimates = [median(generator.lognormal(0, 0.3, 30)) for _ in range(200)]
    assert sum(estimate.low <= 1 <= estimate.high for estimate in estimates) >= 194
