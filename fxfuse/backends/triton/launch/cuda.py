"""Launches a binary on CUDA, with as few Python frames as can be."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any

from fxfuse._compat import cuda as bindings
from fxfuse.backends.triton.build import Binary
from fxfuse.backends.triton.launch import driver
from fxfuse.errors import BuildError

# torch's letter for each parameter type. Both launchers are right for these, and not for 16-bit floats.
_LETTERS = {"i1": "i", "i32": "i", "i64": "l", "u32": "I", "u64": "K", "fp32": "f", "fp64": "d"}


@dataclass(frozen=True)
class Launcher:
    """A loaded kernel. Pointers are ints, and a grid of 0 launches nothing.

    Call it as `launch(grid, stream, *args)`. Or, to save the Python frames, bind `direct` to a name in
    generated code, and write there the text that `spell` gives.
    """

    direct: Callable[..., None]
    template: str
    call: Callable[..., None]

    def __call__(self, grid: int, stream: int, *args: Any) -> None:
        self.call(grid, stream, *args)

    def spell(self, name: str, grid: str, stream: str, args: Sequence[str]) -> str:
        return name + self.template.format(grid=grid, stream=stream, args="".join(f"{arg}, " for arg in args))


def launcher(binary: Binary, device_index: int) -> Launcher:
    """Load `binary` on a device. That device must be the current one at each launch."""
    source = binary.source
    try:
        letters = "".join("O" if p.type.startswith("*") else _LETTERS[p.type] for p in source.params)
        function = driver.load(binary.cubin, source.name, binary.shared, device_index)
    except (KeyError, RuntimeError) as error:
        where = f"cuda:{device_index}"
        raise BuildError(f"kernel {source.name} could not be loaded on {where}: {error!r}") from error
    # Triton appends pointers to scratch memory, which is never used. How many depends on its version.
    scratch = len(set(re.findall(rf"\b{source.name}_param_\d+", binary.ptx))) - len(letters)
    if bindings.FastLauncher and len(letters) + scratch <= bindings.FAST_LAUNCHER_MOST_ARGUMENTS:
        direct = bindings.FastLauncher(function, source.warps, binary.shared, letters, scratch)
        template = "({grid}, 1, 1, {stream}, {args})"
    else:
        direct = MethodType(bindings.launch_kernel, function)  # the cheapest way to bind a first argument
        fixed = f"{source.warps}, {binary.shared}, {letters + 'O' * scratch!r}"
        template = f"({{grid}}, 1, 1, {fixed}, ({{args}}{'0, ' * scratch}), {{stream}})"
    passed = template.format(grid="grid", stream="stream", args="*args, ")
    return Launcher(direct, template, eval(f"lambda grid, stream, *args: direct{passed}", {"direct": direct}))


@contextlib.contextmanager
def on_device(index: int) -> Iterator[None]:
    """The guard that a host function writes out, for code that can spare a microsecond."""
    previous = bindings.current_device()
    bindings.set_device(index)  # always: a fresh thread has no CUDA context until this call
    try:
        yield
    finally:
        if previous != index:
            bindings.restore_device(previous)
