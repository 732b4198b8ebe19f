from tests.frontend.capture.test_restore import *  # noqa: F403
