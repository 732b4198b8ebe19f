from tests.lower.test_interpolation import *  # noqa: F403
