from tests.capture.test_product_gradients import *  # noqa: F403
