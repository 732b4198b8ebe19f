from tests.schedule.test_schedules import *  # noqa: F403
