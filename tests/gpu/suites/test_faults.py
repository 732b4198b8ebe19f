from tests.promise.test_faults import *  # noqa: F403
