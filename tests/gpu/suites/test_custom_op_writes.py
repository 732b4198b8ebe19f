from tests.promise.test_custom_op_writes import *  # noqa: F403
