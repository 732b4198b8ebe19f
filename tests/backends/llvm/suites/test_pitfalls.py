from tests.promise.test_pitfalls import *  # noqa: F403
