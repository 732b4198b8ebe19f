from tests.frontend.rules.test_logits import *  # noqa: F403
