import pytest

from tests.lower.test_structured import *  # noqa: F403

pytestmark = pytest.mark.sweep
