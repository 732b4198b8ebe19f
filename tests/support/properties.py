"""Hypothesis's settings for quick properties, which try the same examples on every run."""

from hypothesis import HealthCheck, settings

quickly = settings(
    max_examples=120, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
