from tests.modes.test_special_values import *  # noqa: F403
