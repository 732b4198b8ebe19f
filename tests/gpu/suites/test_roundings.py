from tests.frontend.rules.test_roundings import *  # noqa: F403
