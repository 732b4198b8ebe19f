from tests.frontend.rules.test_slices import *  # noqa: F403
