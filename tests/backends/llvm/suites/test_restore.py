import pytest

from tests.frontend.capture.test_restore import *  # noqa: F403

pytestmark = pytest.mark.sweep
