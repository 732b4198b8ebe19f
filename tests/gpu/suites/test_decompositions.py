from tests.frontend.test_decompositions import *  # noqa: F403
