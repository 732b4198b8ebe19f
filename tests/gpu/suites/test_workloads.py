from tests.promise.test_workloads import *  # noqa: F403
