from tests.frontend.capture.test_partition import *  # noqa: F403
