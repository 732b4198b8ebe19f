import pytest

from tests.frontend.test_decompositions import *  # noqa: F403

pytestmark = pytest.mark.sweep
