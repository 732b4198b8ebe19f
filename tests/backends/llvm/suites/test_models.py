import pytest

from tests.promise.test_models import *  # noqa: F403

pytestmark = pytest.mark.sweep
