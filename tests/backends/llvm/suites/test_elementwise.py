import pytest

from tests.lower.test_elementwise import *  # noqa: F403

pytestmark = pytest.mark.sweep
