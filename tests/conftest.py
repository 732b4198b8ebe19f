import pytest
import torch

from fxfuse import backend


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
def device():
    """Where generated kernels run: in the interpreter here, and on CUDA in tests/gpu."""
    pytest.importorskip("triton")
    return "cpu"
