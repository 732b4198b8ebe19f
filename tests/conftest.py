import logging
import tempfile
from pathlib import Path

import pytest
import torch

from fxfuse import backend
from fxfuse.runtime import warm

# pytest captures any logger that doesn't propagate, and torch then writes out every graph for this one.
logging.getLogger("torch.__trace").handlers.clear()
logging.getLogger("torch.__trace").propagate = True


@pytest.fixture(scope="session", autouse=True)
def registered_backend():
    """A checkout that isn't installed has no entry point."""
    if "fxfuse" not in torch.compiler.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(backend.backend, name="fxfuse")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def interpreter():
    pytest.importorskip("triton")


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
    monkeypatch.setattr(warm.Slot, "read", lambda slot: None)
