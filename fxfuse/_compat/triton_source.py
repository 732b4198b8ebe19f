"""From a kernel's text to its @triton.jit function."""

from __future__ import annotations

import importlib.util
import itertools
import linecache
import weakref
from typing import Any

from fxfuse.codegen.source import KernelSource
from fxfuse.runtime.errors import ToolchainError

_serial = itertools.count()


def require_triton() -> None:
    if importlib.util.find_spec("triton") is None:
        raise ToolchainError("generated kernels need Triton, which is not installed: pip install triton")


def jit_function(source: KernelSource) -> Any:
    # Triton reads a function's text with `inspect`, which looks in the line cache before the disk.
    filename = f"<fxfuse {source.name} {next(_serial)}>"
    linecache.cache[filename] = (
        len(source.text),
        None,
        [*map("{}\n".format, source.text.split("\n"))],
        filename,
    )
    module: dict[str, Any] = {"__name__": "fxfuse_kernel"}
    exec(compile(source.text, filename, "exec"), module)
    weakref.finalize(module[source.name], linecache.cache.pop, filename, None)
    return module[source.name]
