import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytest.importorskip("expecttest", reason="torch's OpInfo database imports it")


def sweep(journal, *flags):
    command = [sys.executable, "-m", "tests.sweeps.opinfo", journal, *flags]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    return [json.loads(line) for line in journal.read_text().splitlines()]


def test_a_seeded_slice_agrees_with_eager(tmp_path):
    records = sweep(tmp_path / "journal.jsonl", "--slice", "16")
    assert len(records) == 16
    assert sum(bool(record["excluded"]) for record in records) <= 1  # a fault in the sweep would exclude all
    assert sum(bool(record.get("launches")) for record in records) >= 8


@pytest.mark.sweep
def test_every_in_place_form_agrees_with_eager(tmp_path):
    records = sweep(tmp_path / "journal.jsonl", "--dtypes", "float32", "--in-place")
    assert sum(bool(record.get("launches")) for record in records) > 100


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_every_entry_agrees_with_eager(dtype, request):
    """An interrupted run goes on where it stopped. One that passes leaves no journal."""
    journal = request.config.cache.mkdir("opinfo") / f"{dtype}.jsonl"
    records = {record["op"]: record for record in sweep(journal, "--dtypes", dtype)}
    journal.unlink()
    plans = [record.get("plan") for record in records.values() if record["family"] == "unary, binary"]
    assert plans.count("fused") >= 0.9 * (len(plans) - plans.count("no launch")) or dtype != "float32"


@pytest.mark.sweep
def test_every_entry_agrees_as_machine_code(tmp_path):
    records = sweep(tmp_path / "journal.jsonl", "--native")
    assert sum(bool(record.get("launches")) for record in records) > len(records) / 3
