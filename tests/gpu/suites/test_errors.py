from tests.promise.test_errors import *  # noqa: F403
