"""GPUs on which small tensors get the schedules that large ones get on a real GPU."""

import contextlib
from dataclasses import replace
from unittest import mock

from fxfuse.backends import choice
from fxfuse.backends.triton.gpu import H100, Gpu

# Rows of over 256 elements are looped, few rows are split, and a launch costs as much as 100 bytes.
SMALL = replace(H100, name="small", processors=8, registers=512, bandwidth=1e8, launch_seconds=1e-6)


@contextlib.contextmanager
def planning_for(gpu):
    """In the interpreter, and on CUDA. Only the interpreter grows its tiles to keep a grid short."""
    real = Gpu.of
    on_cuda = lambda device: replace(gpu, capability=real(device).capability, max_programs=None)
    with mock.patch.object(choice, "INTERPRETER", gpu), mock.patch.object(Gpu, "of", on_cuda):
        yield
