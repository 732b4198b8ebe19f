from tests.promise.test_callers_memory import *  # noqa: F403
