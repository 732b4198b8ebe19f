from tests.capture.test_expansions import *  # noqa: F403
