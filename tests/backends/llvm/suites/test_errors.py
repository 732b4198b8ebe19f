import pytest

from tests.promise.test_errors import *  # noqa: F403

pytestmark = pytest.mark.sweep
