from tests.frontend.rules.test_padding import *  # noqa: F403
