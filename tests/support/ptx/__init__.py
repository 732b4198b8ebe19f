"""An emulator for the PTX that Triton emits. It shows what compiled kernels compute, and never how fast.

    run(ptx, grid=(8, 1, 1), arguments=[x.data_ptr(), 1024], shared_bytes=0, allocations=[(start, end)])

Many threads advance together, with one numpy array for each register. Global memory is the process's own.

| File | Job |
|---|---|
| parser.py | Text to instructions |
| operations.py, floats.py | What each instruction that only computes gives |
| registers.py | Values, and which of their bits nothing wrote |
| memory.py, races.py | Checked loads and stores, and who made them |
| actions.py | What each instruction does, with memory and other threads too |
| blocks.py, threads.py, launch.py | Control flow, for a batch of programs and for the grid |

The special function unit's approximations are computed exactly, and ptxas, which turns PTX into machine
code, is not involved.
"""

from tests.support.ptx.errors import AssertFailed, Fault, Race, UnknownInstruction
from tests.support.ptx.launch import run
from tests.support.ptx.memory import Traffic

__all__ = ["AssertFailed", "Fault", "Race", "Traffic", "UnknownInstruction", "run"]
