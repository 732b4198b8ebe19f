from tests.schedule.test_memory import *  # noqa: F403
