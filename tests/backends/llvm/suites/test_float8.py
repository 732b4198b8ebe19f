from tests.lower.test_float8 import *  # noqa: F403
