import pytest

from tests.promise.test_faults import *  # noqa: F403

pytestmark = pytest.mark.sweep
