from tests.capture.test_special_values import *  # noqa: F403
