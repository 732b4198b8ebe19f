"""The tests are tested: each of these faults is put in a copy of the package, and must make one fail."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SUITES = ["schedule", "fusion", "test_backend.py", "lower", "promise", "fuzz"]
INDEXING = "backends/triton/codegen/indexing.py"
BUGS = {
    "a mask is off by one": (INDEXING, "{mask} = {name} < {self", "{mask} = {name} <= {self"),
    "a mask drops the last lane": (
        INDEXING,
        "{mask} = {name} < {self",
        "{mask} = {name} + 1 < {self",
    ),
    "masked lanes are summed": (
        "backends/triton/codegen/reductions.py",
        "if mask else text",
        "if False else text",
    ),
    "masked lanes are accumulated": (
        "backends/loops/accumulators.py",
        "where(counted, x.args[0], neutral)",
        "x.args[0]",
    ),
    "a rounding is dropped": ("ir/expr.py", "x.attr == EXACT or is_lossless(dtype, x.dtype)", "True"),
    "a kernel races with itself": ("fusion/merge.py", "if both.races():", "if False:"),
    "a live operand is overwritten": ("schedule/memory.py", "position == memory", "position <= memory"),
    "a transposed operand is overwritten": (
        "schedule/memory.py",
        "if in_step and replace(view, buffer=result).is_whole:",
        "if True:",
    ),
    "a write doesn't wait for readers": ("fusion/dependencies.py", "for r in readers if", "for r in () if"),
    "a saved tensor is overwritten": ("_compat/ownership.py", "_holders(tensor) == alone and ", ""),
    "alignment is assumed": ("ir/specialization.py", "buffer.storage not in self.misaligned and ", ""),
}


def test_each_bug_has_one_place_to_go():
    for bug, (name, right, _) in BUGS.items():
        assert (ROOT / "fxfuse" / name).read_text().count(right) == 1, (
            f"the code has changed: plant '{bug}' anew"
        )


@pytest.mark.sweep
@pytest.mark.parametrize("bug", BUGS)
def test_the_suite_catches(bug, tmp_path, interpreter):
    for folder in "fxfuse", "tests", "benchmarks":
        shutil.copytree(ROOT / folder, tmp_path / folder)
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    name, right, wrong = BUGS[bug]
    text = (path := tmp_path / "fxfuse" / name).read_text()
    path.write_text(text.replace(right, wrong))
    command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=line", *(f"tests/{each}" for each in SUITES)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    print(done.stdout[-600:])
    assert done.returncode == pytest.ExitCode.TESTS_FAILED
