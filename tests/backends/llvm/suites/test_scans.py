from tests.lower.test_scans import *  # noqa: F403
