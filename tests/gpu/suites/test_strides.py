from tests.frontend.capture.test_strides import *  # noqa: F403
