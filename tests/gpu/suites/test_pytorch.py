from tests.promise.test_pytorch import *  # noqa: F403
