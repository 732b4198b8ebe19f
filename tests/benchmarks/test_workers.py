import time

import pytest

from benchmarks import workers

CHILD = """
import os, time
from benchmarks.workers import serve

def work(name, greeting):
    if name == "crashes":
        os._exit(7)
    if name == "hangs":
        time.sleep(600)
    return {"said": greeting, "pid": os.getpid(), "quotient": 1 / len(name)}

serve(work, restart=lambda result: "error" in result)
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "child.py").write_text(CHILD)
    files = lambda names: {name: tmp_path / f"{name}.json" for name in names}
    keywords = {"settings": {"greeting": "hello"}, "environment": {"PYTHONPATH": str(tmp_path)}}
    return lambda *names, **limits: workers.run("child", files(names), **keywords, **limits)


def test_a_case_that_fails_crashes_or_hangs_costs_only_itself(run):
    found = run("first", "", "crashes", "hangs", "last", most_seconds=3)
    assert found["first"]["said"] == found["last"]["said"] == "hello"
    assert "ZeroDivisionError" in found[""]["error"]
    assert "status 7" in found["crashes"]["error"] and "over 3 s" in found["hangs"]["error"]


def test_finished_cases_are_kept_and_the_deadline_leaves_the_rest_out(run):
    first = run("first")
    assert run("first", "hangs", "last", deadline=time.monotonic() + 0.5) == first
