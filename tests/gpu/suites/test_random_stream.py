from tests.test_random_stream import *  # noqa: F403
