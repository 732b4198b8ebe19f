from tests.promise.test_custom_op_memory import *  # noqa: F403
