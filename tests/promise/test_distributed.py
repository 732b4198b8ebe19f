"""DDP, FSDP2, DTensor and collectives against eager, in two gloo processes that share one cache."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.scenarios import PATHS

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pytest.importorskip("triton")
    folder = tmp_path_factory.mktemp("ranks")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "FXFUSE_CACHE_DIR": str(folder)}
    commands = [[sys.executable, "-m", "tests.support.ranks", str(rank), folder] for rank in (0, 1)]
    processes = [subprocess.Popen(command, env=env, cwd=Path(__file__).parents[2]) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1)]


def test_both_ranks_agree_with_eager_and_collectives_keep_their_order(ranks):
    """In one test, or each of pytest's workers would start the ranks anew."""
    for case, path in itertools.product(["ddp", "fsdp", "dtensor", "order"], PATHS):
        verdicts = [rank[f"{case} {path}"] for rank in ranks]
        for verdict in verdicts:
            assert verdict["error"] is None, f"{case} {path}: {verdict['error']}"
        # A rank that is behind may find its graph in the cache, where the other left it.
        assert any(verdict["kernels" if path == "kernels" else "graphs"] for verdict in verdicts), (
            case,
            path,
        )
    written = ["all_reduce"] * 3 + ["all_gather_into_tensor", "all_reduce"]
    for path in PATHS:
        assert [rank[f"order {path}"]["collectives"] for rank in ranks] == [written, written]
