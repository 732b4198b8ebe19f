from tests.schedule.test_ceiling import *  # noqa: F403
