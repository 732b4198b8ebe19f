from tests.fusion.test_schedules import *  # noqa: F403
