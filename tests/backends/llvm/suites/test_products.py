from tests.lower.test_products import *  # noqa: F403
