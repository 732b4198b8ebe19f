from tests.rules.test_einsum import *  # noqa: F403
