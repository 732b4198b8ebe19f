from tests.promise.test_models import *  # noqa: F403
