from tests.promise.test_gradients import *  # noqa: F403
