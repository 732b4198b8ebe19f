from tests.capture.test_strides import *  # noqa: F403
