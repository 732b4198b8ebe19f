from tests.modes.test_plan import *  # noqa: F403
