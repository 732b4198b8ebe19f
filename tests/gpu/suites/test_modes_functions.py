from tests.modes.test_functions import *  # noqa: F403
