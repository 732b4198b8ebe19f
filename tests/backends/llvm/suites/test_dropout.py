import pytest

from tests.promise.test_dropout import *  # noqa: F403

pytestmark = pytest.mark.sweep
