import pytest

from tests.lower.test_slice_runs import *  # noqa: F403

pytestmark = pytest.mark.sweep
