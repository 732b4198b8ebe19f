from tests.modes.test_compiled import *  # noqa: F403
