from tests.capture.test_foreach import *  # noqa: F403
