"""One interpreted launch: its arguments are checked and bound, its programs run, its accesses recorded."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fxfuse.backends.triton.interpreter.memory import Memory, Span, distinct_bytes, poison, raw
from fxfuse.backends.triton.launch.table import TensorTable
from fxfuse.backends.triton.source import KernelSource, Param
from fxfuse.backends.triton.triton_source import jit_function, require_triton
from fxfuse.errors import KernelCheckError
from fxfuse.ir import sizes


@dataclass(frozen=True)
class InterpretedLaunch:
    """One interpreted launch. Each load or store in the source counts the distinct bytes that it touched."""

    source: KernelSource
    grid: int
    loaded_bytes: int
    stored_bytes: int


_recordings: dict[object, list[InterpretedLaunch]] = {}


@contextlib.contextmanager
def recording() -> Iterator[list[InterpretedLaunch]]:
    """A list that gets every interpreted launch of the process, so also those of autograd's threads."""
    key = object()
    _recordings[key] = []
    try:
        yield _recordings[key]
    finally:
        del _recordings[key]


def poisoned_empty(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A CPU buffer in which an element that nobody wrote shows: NaN, a wild integer, or True."""
    tensor = torch.empty_strided(size, stride, dtype=dtype, device="cpu")
    span, width = _span("", tensor), dtype.to_real().itemsize
    if tensor.numel():  # element by element, so that the gaps of a widely strided tensor are never paged in
        strides = [*(step * dtype.itemsize for step in stride), width]
        shape = *size, dtype.itemsize // width
        bits = np.ndarray(shape, f"u{width}", raw(span.start, span.end), 0, strides)
        bits[...] = 1 if dtype == torch.bool else poison(width)
    return tensor


def launcher(source: KernelSource) -> Callable[..., None]:
    """`launch(grid, *args)`: a CPU tensor or a `TensorTable` for each pointer, a number for the rest."""
    require_triton()
    from fxfuse.backends.triton.interpreter.evaluator import Evaluator

    kernel = jit_function(source)
    functions: dict[Any, Any] = {}

    def launch(grid: int, *args: Any) -> None:
        try:
            if len(args) != len(source.params):
                raise KernelCheckError(f"takes {len(source.params)} arguments, not {len(args)}")
            spans: list[Span] = []
            tables: list[np.ndarray] = []  # kept alive until the launch ends
            values = [_bind(param, arg, spans, tables) for param, arg in zip(source.params, args)]
            memory = Memory(spans)
            run = Evaluator(memory, grid, source.asserts, functions)
            with np.errstate(all="ignore"):  # masked lanes compute on poison
                typed = [run.argument(param.type, value) for param, value in zip(source.params, values)]
                for program in range(grid):
                    run.program(program, kernel, typed, dict(source.constants))
            memory.check_races(source.scatters)
        except KernelCheckError as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if frame.filename == kernel.fn.__code__.co_filename]
            where = f"\n  in program {memory.program}, line {own[-1].lineno}: {own[-1].line}" if own else ""
            raise KernelCheckError(f"kernel {source.name}: {error}{where}") from None
        except Exception as error:
            error.add_note(f"in the interpreted kernel {source.name}")
            raise
        for launches in list(_recordings.values()):
            loaded, stored = distinct_bytes(memory.loads), distinct_bytes(memory.stores)
            launches.append(InterpretedLaunch(source, grid, loaded, stored))

    return launch


def _bind(param: Param, arg: Any, spans: list[Span], tables: list[np.ndarray]) -> Any:
    """Check one argument. Gives a number or a span, and adds the memory that it reaches to `spans`."""
    if isinstance(arg, TensorTable):
        table = np.array([e.data_ptr() if isinstance(e, torch.Tensor) else e for e in arg.entries], np.int64)
        tables.append(table)
        tensors = ((i, entry) for i, entry in enumerate(arg.entries) if isinstance(entry, torch.Tensor))
        spans += [_span(f"{param.name}[{i}]", tensor) for i, tensor in tensors]
        arg = Span(param.name, table.ctypes.data, table.ctypes.data + table.nbytes)
    elif param.type.startswith("*"):
        arg = arg if isinstance(arg, Span) else _span(param.name, arg)
    elif param.type in ("i32", "i64") and not -(limit := 2 ** (int(param.type[1:]) - 1)) <= arg < limit:
        raise KernelCheckError(f"{param.name} = {arg} does not fit in {param.type}")
    if isinstance(arg, Span):
        spans.append(arg)
    if param.multiple_of_16 and (number := arg.start if isinstance(arg, Span) else arg) % 16:
        raise KernelCheckError(f"{param.name} was promised to be a multiple of 16, but is {number}")
    return arg


def _span(name: str, tensor: Any) -> Span:
    if not (isinstance(tensor, torch.Tensor) and tensor.is_cpu):
        raise KernelCheckError(f"{name} must be a CPU tensor, not {getattr(tensor, 'device', type(tensor))}")
    start, elements = tensor.data_ptr(), sizes.span(tensor.shape, tensor.stride())
    return Span(name, start, start and start + elements * tensor.itemsize)
