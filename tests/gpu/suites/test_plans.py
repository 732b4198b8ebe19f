from tests.fusion.test_plans import *  # noqa: F403
