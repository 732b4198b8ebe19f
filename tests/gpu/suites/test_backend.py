from tests.test_backend import *  # noqa: F403
