from tests.capture.test_partition import *  # noqa: F403
