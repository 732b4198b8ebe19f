from tests.frontend.rewrite.test_backward import *  # noqa: F403
from tests.frontend.rewrite.test_tuples import *  # noqa: F403
from tests.frontend.rules.test_freezing import *  # noqa: F403
from tests.fusion.test_policy import *  # noqa: F403
from tests.runtime.test_freeze import *  # noqa: F403
