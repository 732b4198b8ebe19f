from tests.promise.test_dropout import *  # noqa: F403
