from tests.frontend.capture.test_foreach import *  # noqa: F403
