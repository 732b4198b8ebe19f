"""Runs the CUDA tests against the stand-in driver, which needs a process of its own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support import driver

ROOT = Path(__file__).parents[3]


SLICES = {
    "runtime": [
        "tests/gpu/test_runtime.py",
        *map(str, sorted(ROOT.glob("tests/backends/triton/stand_in_*.py"))),
    ],
    "compiled code": [
        "tests/gpu/test_compiled_code.py",
        "tests/gpu/test_dropout_stream.py",
        "tests/gpu/suites/test_fuzz.py",
        "tests/gpu/suites/test_models.py::test_small_models[gpt2_train]",
        "tests/gpu/test_full_size.py::test_a_workload_is_right_in_its_full_size_schedule[layernorm_train]",
    ],
}


@pytest.mark.skipif(not (torch.version.cuda and driver.available()), reason="needs torch for CUDA, and cc")
@pytest.mark.parametrize("files", SLICES.values(), ids=SLICES)
def test_the_cuda_path_against_the_stand_in_driver(files, tmp_path):
    command = [sys.executable, "-m", "tests.support.fake_cuda", "-q", "--tb=short", *files]
    environment = os.environ | {"FXFUSE_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not re.search(r"\d skipped", result.stdout), result.stdout


def test_importing_the_runtime_leaves_triton_alone():
    code = "import sys; sys.modules['triton'] = None; import fxfuse.backends.choice"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
