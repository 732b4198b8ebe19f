from tests.test_missing_fakes import *  # noqa: F403
