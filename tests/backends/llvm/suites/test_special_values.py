import pytest

from tests.frontend.test_special_values import *  # noqa: F403

pytestmark = pytest.mark.sweep
