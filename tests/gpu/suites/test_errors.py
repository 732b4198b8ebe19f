from tests.test_errors import *  # noqa: F403
