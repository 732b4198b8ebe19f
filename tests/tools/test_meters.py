import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fxfuse.tools.compare.meters import Activity, between_markers, profile_of
from tests.support import driver

MARKER = "at::cuda::(anonymous namespace)::spin_kernel(long)"


def test_a_trace_is_cut_into_calls_without_the_flushes_between_them():
    names = ["flush", MARKER, "a", "b", MARKER, "flush", MARKER, MARKER, "flush", MARKER, "a", MARKER]
    trace = [Activity(start, start + 0.5, name) for start, name in enumerate(names)]
    calls = between_markers(reversed(trace))
    assert [[activity.name for activity in call] for call in calls] == [["a", "b"], [], ["a"]]


def test_gpu_time_leaves_out_gaps_and_counts_overlap_once():
    call = [Activity(0, 4, "a"), Activity(1, 2, "b"), Activity(3, 5, "b"), Activity(10, 11, "a")]
    profile = profile_of([call, call])
    assert (profile.samples, profile.launches) == ([6, 6], 4)
    assert [(k.name, k.launches, k.seconds) for k in profile.kernels] == [("a", 2, 5), ("b", 2, 3)]


@pytest.mark.skipif(not (torch.version.cuda and driver.available()), reason="needs torch for CUDA, and cc")
def test_the_cuda_path_against_the_stand_in_driver():
    command = [sys.executable, "-m", "tests.support.fake_cuda", "-q", "tests/tools/stand_in_gpu.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr
