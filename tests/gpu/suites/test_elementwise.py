from tests.lower.test_elementwise import *  # noqa: F403
