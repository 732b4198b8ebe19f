from tests.promise.test_returned_views import *  # noqa: F403
