from tests.test_workloads import *  # noqa: F403
