from tests.lower.test_slice_runs import *  # noqa: F403
