"""Private compilation caches, so that a cold start is cold and the user's files are never touched."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fxfuse._compat.measuring import forget_compilations

VARIABLES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "FXFUSE_CACHE_DIR": "fxfuse",
}
_Memoised: Any = type(functools.cache(len))


@contextlib.contextmanager
def caches_in(folder: Path) -> Iterator[None]:
    """Inside, the compilers remember what is in `folder` and nothing else, as a new process would."""
    before = {name: os.environ.get(name) for name in VARIABLES}
    os.environ.update({name: str(folder / part) for name, part in VARIABLES.items()})
    _forget()
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            if value is not None:
                os.environ[name] = value
        _forget()  # some entries hold paths into the folder


def _forget() -> None:
    forget_compilations()
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("fxfuse.") else ():
            # A cache with no bound holds something that is made once, such as a loaded library.
            if isinstance(value, _Memoised) and value.cache_parameters()["maxsize"] is not None:
                value.cache_clear()
