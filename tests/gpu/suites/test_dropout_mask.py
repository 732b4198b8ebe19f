from tests.lower.test_dropout import *  # noqa: F403
