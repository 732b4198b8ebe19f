from tests.program.test_memory import *  # noqa: F403
