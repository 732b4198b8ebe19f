from pathlib import Path

import pytest

from tests.lower import test_statistics
from tests.support.cpus import compiling_for

HERE = Path(__file__).parent
# These assert that kernels share a launch, or what Triton's source says.
ABOUT_A_GPUS_PLAN = {
    "test_a_cache_is_updated_in_place",
    "test_a_variance_by_hand_measures_from_its_own_mean_in_one_pass",
    "test_an_optimizer_step_is_a_few_launches",
    "test_long_rows_that_are_out_of_line_are_peeled",
    "test_peeled_rows_may_be_shorter_than_their_ends",
    "test_an_elementwise_kernel_peels_rows_that_have_values_of_their_own",
    # These plant a failure in Triton. test_runtime.py has LLVM's.
    "test_kernels_that_fail_to_compile_run_in_eager",
    "test_one_failure_is_one_warning_with_a_script_and_other_kernels_still_run",
    "test_a_failure_is_raised_on_request",
}


@pytest.fixture
def device(monkeypatch):
    def has_reductions(built, schedule):
        assert any(tile.kernel.reduced for tile in built.tiles) or schedule == "unrolled"

    monkeypatch.setattr(test_statistics, "assert_scheduled", has_reductions)  # the CPU's have their own test
    with compiling_for():
        yield "cpu"


def pytest_collection_modifyitems(items):
    wanted = lambda item: "device" in item.fixturenames and item.originalname not in ABOUT_A_GPUS_PLAN
    items[:] = [item for item in items if not item.path.is_relative_to(HERE) or wanted(item)]
