from tests.frontend.test_special_values import *  # noqa: F403
