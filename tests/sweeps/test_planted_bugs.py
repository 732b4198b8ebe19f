"""The tests are tested: each of these faults is put in a copy of the package, and must make one fail."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SUITES = ["promise/test_pitfalls.py", "schedule", "fusion", "test_backend.py", "lower", "promise", "fuzz"]
BUGS = {
    "a mask is off by one": ("codegen/indexing.py", "{name} < {self.length", "{name} <= {self.length"),
    "a mask drops the last lane": (
        "codegen/indexing.py",
        "{name} < {self.length",
        "{name} + 1 < {self.length",
    ),
    "masked lanes are summed": ("codegen/accumulators.py", "if mask else text", "if False else text"),
    "a rounding is dropped": ("ir/expr.py", "== dtype and is_lossless(dtype, x.dtype)", "== dtype"),
    "a kernel races with itself": ("schedule/merge.py", "if both.races():", "if False:"),
    "a live operand is overwritten": ("program/memory.py", "position == homes", "position <= homes"),
    "a transposed operand is overwritten": (
        "program/memory.py",
        "if replace(view, buffer=result).is_whole and all(",
        "if True or all(",
    ),
    "a write doesn't wait for readers": ("schedule/flow.py", "for r in readers if", "for r in () if"),
    "a saved tensor is overwritten": ("_compat/ownership.py", "_holders(tensor) == _alone() and ", ""),
    "alignment is assumed": ("schedule/facts.py", "buffer.home not in self.misaligned and ", ""),
}


@pytest.mark.sweep
@pytest.mark.parametrize("bug", BUGS)
def test_the_suite_catches(bug, tmp_path, interpreter):
    for folder in "fxfuse", "tests", "benchmarks":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    name, right, wrong = BUGS[bug]
    text = (path := tmp_path / "fxfuse" / name).read_text()
    assert text.count(right) == 1, "the code has changed: plant this bug anew"
    path.write_text(text.replace(right, wrong))
    command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=line", *(f"tests/{each}" for each in SUITES)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout[-600:])
    assert done.returncode == pytest.ExitCode.TESTS_FAILED
