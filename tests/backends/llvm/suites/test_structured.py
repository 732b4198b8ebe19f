from tests.lower.test_structured import *  # noqa: F403
