from tests.frontend.capture.test_product_gradients import *  # noqa: F403
