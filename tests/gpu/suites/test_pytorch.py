from tests.test_pytorch import *  # noqa: F403
