from tests.frontend.rules.test_einsum import *  # noqa: F403
