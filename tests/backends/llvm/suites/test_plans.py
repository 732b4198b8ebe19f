import pytest

from tests.fusion.test_plans import *  # noqa: F403

pytestmark = pytest.mark.sweep
