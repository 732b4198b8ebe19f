from tests.rules.test_roundings import *  # noqa: F403
