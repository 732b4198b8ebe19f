from tests.lower.test_elementwise_cuda import *  # noqa: F403
