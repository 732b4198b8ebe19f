from tests.test_models import *  # noqa: F403
