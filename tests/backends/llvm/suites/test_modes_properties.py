import pytest

from tests.modes.test_properties import *  # noqa: F403

pytestmark = pytest.mark.sweep
