import pytest

from tests.schedule.test_ceiling import *  # noqa: F403

pytestmark = pytest.mark.sweep
