from tests.lower.test_scatters import *  # noqa: F403
