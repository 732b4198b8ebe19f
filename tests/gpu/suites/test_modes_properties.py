from tests.modes.test_properties import *  # noqa: F403
