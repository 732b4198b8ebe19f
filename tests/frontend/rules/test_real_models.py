"""The rules that remove work fire on unmodified models, whose results and gradients stay eager's."""

import copy
import logging

import pytest
import torch

from benchmarks.savings import JOBS
from fxfuse.frontend.rules import logits
from tests.support.agree import assert_same, observe

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if job.rule != "pad_matmul"])
def test_it_fires_and_agrees_with_eager(name, monkeypatch, caplog):
    monkeypatch.setattr(logits, "LEAST_BYTES_IN_TRAINING", 0)
    job = JOBS[name]
    module, args = job.make("cpu", torch.float32, tiny=True)
    compiled = torch.compile(copy.deepcopy(module), backend="fxfuse", options={"on_error": "raise"})
    with caplog.at_level(logging.DEBUG, "fxfuse.frontend.rewrite"):
        got = observe(compiled, copy.deepcopy(args))
    assert f"{job.rule} at" in caplog.text
    assert_same(got, observe(module, args), scaled=1e-4)
