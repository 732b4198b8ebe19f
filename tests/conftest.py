import faulthandler
import gc
import importlib.util
import logging
import os
import signal
import sys
import tempfile
from pathlib import Path

# Before torch starts OpenMP, whose idle threads would spin on the cores of pytest's other workers.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

from fxfuse import backend
from fxfuse.backends import choice
from fxfuse.runtime import graph_cache
from tests.support.verifying import verifying

# pytest captures any logger that doesn't propagate, and torch then writes out every graph for this one.
logging.getLogger("torch.__trace").handlers.clear()
logging.getLogger("torch.__trace").propagate = True
gc.set_threshold(50_000)  # tracing makes many small objects, and few of them are garbage

# Seconds for one test. A whole run on a GPU has 8 minutes, so one that hangs mustn't take them all.
TIME_LIMITS = {"gpu": 120, "default": 600, "sweep": 7200}
GRACE = 30  # then the process ends, as a signal can't interrupt a compiler or a driver
STDERR = pytest.StashKey()
HAS_TRITON = importlib.util.find_spec("triton") is not None


def pytest_configure(config):
    config.stash[STDERR] = os.dup(sys.__stderr__.fileno())  # the terminal's, whatever is captured later


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """The vision models need timm, and so a torchvision that not every build of torch has."""
    try:
        return (yield)
    except ModuleNotFoundError as error:
        if error.name != "timm":
            raise
        pytest.skip("it needs timm")


@pytest.fixture(autouse=True)
def time_limit(request):
    on_gpu = torch.cuda.is_available() and "tests.support.fake_cuda" not in sys.modules
    kind = "sweep" if request.node.get_closest_marker("sweep") else "gpu" if on_gpu else "default"
    seconds = TIME_LIMITS[kind]
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail(f"it took over {seconds} s"))
    signal.alarm(seconds)
    faulthandler.dump_traceback_later(seconds + GRACE, exit=True, file=request.config.stash[STDERR])
    yield
    signal.alarm(0)
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(scope="session", autouse=True)
def registered_backend():
    """A checkout that isn't installed has no entry point."""
    if "fxfuse" not in torch.compiler.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(backend.backend, name="fxfuse")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    # torch keeps records of every compilation. Walking them in each collection would take longer and longer.
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def ir_faults():
    with verifying() as faults:
        yield faults


@pytest.fixture(autouse=True)
def verified_stages(ir_faults):
    yield
    found, ir_faults[:] = ir_faults[:], []
    if found:
        pytest.fail("\n".join(found), pytrace=False)


@pytest.fixture
def interpreter():
    pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def skipped_without_triton(monkeypatch):
    """A test that asks for `interpret` needs Triton, whether or not it takes `interpreter`."""
    if not HAS_TRITON:
        monkeypatch.setattr(choice, "require_triton", lambda: pytest.skip("it needs Triton"))


@pytest.fixture
def device(interpreter):
    """Where generated kernels run: in the interpreter here, and on CUDA in tests/gpu."""
    return "cpu"


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Nothing is written to the user's cache, even by a fixture that outlives a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FXFUSE_CACHE_DIR", str(folder := tmp_path_factory.mktemp("cache")))
        (folder / "kernels").mkdir()
        yield folder


@pytest.fixture(autouse=True)
def cold_starts(session_cache, monkeypatch):
    """Tests share binaries. A graph is saved as usual but never found, as tests patch the compiler."""
    folder = Path(tempfile.mkdtemp(dir=session_cache))
    (folder / "kernels").symlink_to(session_cache / "kernels")
    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(folder))  # for the processes that it starts
    monkeypatch.setattr(graph_cache.GraphCacheEntry, "read", lambda entry: None)
