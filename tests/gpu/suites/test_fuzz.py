from tests.fuzz.test_fuzz import *  # noqa: F403
