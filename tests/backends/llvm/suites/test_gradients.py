import pytest

from tests.promise.test_gradients import *  # noqa: F403

pytestmark = pytest.mark.sweep
