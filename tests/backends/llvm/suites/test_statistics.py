from tests.lower.test_statistics import *  # noqa: F403
