"""From a kernel's text to its @triton.jit function."""

import contextlib
import importlib.util
import itertools
import linecache
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from fxfuse.backends.triton.source import KernelSource
from fxfuse.collection import without_collection
from fxfuse.errors import ToolchainError

_serial = itertools.count()
_parsing = threading.Lock()


@contextlib.contextmanager
def parsing() -> Iterator[None]:
    """Python 3.11's `ast` fails if a collection lets another thread parse in the middle of this one."""
    with _parsing, without_collection():
        yield


def require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise ToolchainError("generated kernels need Triton, which is not installed: pip install triton")


def jit_function(source: KernelSource) -> Any:
    # Triton reads a function's text with `inspect`, which looks in the line cache before the disk.
    filename = f"<fxfuse {source.name} {next(_serial)}>"
    lines = [f"{line}\n" for line in source.text.split("\n")]
    linecache.cache[filename] = len(source.text), None, lines, filename
    module: dict[str, Any] = {"__name__": "fxfuse_kernel"}
    exec(compile(source.text, filename, "exec"), module)
    weakref.finalize(module[source.name], linecache.cache.pop, filename, None)
    return module[source.name]
