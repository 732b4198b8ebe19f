import pytest

from tests.modes.test_functions import *  # noqa: F403

pytestmark = pytest.mark.sweep
