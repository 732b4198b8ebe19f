from tests.promise.test_missing_fakes import *  # noqa: F403
