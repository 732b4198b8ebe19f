from tests.test_faults import *  # noqa: F403
