from tests.test_gradients import *  # noqa: F403
