import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytest.importorskip("expecttest", reason="torch's OpInfo database imports it")


def sweep(*flags):
    """How many calls that eager rejects were compiled, and how many valid ones were tried."""
    command = [sys.executable, "-m", "tests.sweeps.errors", *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    counts = json.loads(done.stdout.splitlines()[-1])
    return sum(n for kind, n in counts.items() if kind.endswith("compiled")), counts["valid calls tried"]


def test_a_seeded_slice_raises_where_eager_does():
    compiled, tried = sweep("--match", "softmax|norm$|scatter$|loss$", "--slice", "4", "--samples", "1")
    assert compiled >= 10 and tried >= 20


@pytest.mark.sweep
@pytest.mark.parametrize("flags", [(), ("--in-place",)], ids=["functional", "in place"])
def test_every_entry_raises_where_eager_does(flags):
    compiled, tried = sweep(*flags)
    assert compiled > 100 and tried > 100
