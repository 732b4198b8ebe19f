from tests.promise.test_flex_attention import *  # noqa: F403
