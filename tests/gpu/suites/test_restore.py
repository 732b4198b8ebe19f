from tests.capture.test_restore import *  # noqa: F403
