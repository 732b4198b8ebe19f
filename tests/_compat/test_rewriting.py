import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fxfuse._compat.rewriting import faking, to_fake, triton_launches
from tests._compat.support import expect_parameters, no_effect, not_needed


def test_a_triton_launch_goes_to_the_handler_on_this_thread_only():
    jit = pytest.importorskip("triton.runtime.jit")
    expect_parameters(jit.KernelInterface, "__getitem__", "self", "grid")
    assert jit.JITFunction.__getitem__ is jit.KernelInterface.__getitem__, no_effect("`triton_launches`")

    class Kernel(jit.KernelInterface):
        def run(self, *args, **kwargs):
            return "ran"

    kernel = Kernel()
    launch = lambda: kernel[(1,)](2, n=3)
    with triton_launches(lambda *handled: handled), ThreadPoolExecutor(1) as other:
        assert launch() == (kernel, (1,), (2,), {"n": 3}), no_effect("`triton_launches`")
        assert other.submit(launch).result() == "ran"
    assert launch() == "ran"


def test_a_fake_kernels_error_is_not_logged_on_this_thread_only(monkeypatch):
    records = []
    log = logging.getLogger("torch._subclasses.fake_tensor")
    monkeypatch.setattr(log, "callHandlers", records.append)

    def logs_an_error():
        records.clear()
        with pytest.raises(RuntimeError):
            torch.mm(*fakes)
        return bool(records)

    fakes = to_fake([torch.ones(1, 2), torch.ones(1, 2)])
    assert logs_an_error(), not_needed("the filter in `faking`")
    with faking(fakes[0]), ThreadPoolExecutor(1) as other:
        assert not logs_an_error(), no_effect("the filter in `faking`")
        assert other.submit(logs_an_error).result()
