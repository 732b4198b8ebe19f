from tests.test_callers_memory import *  # noqa: F403
