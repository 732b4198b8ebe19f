from tests.test_pitfalls import *  # noqa: F403
