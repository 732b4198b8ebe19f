from tests.promise.test_random_stream import *  # noqa: F403
