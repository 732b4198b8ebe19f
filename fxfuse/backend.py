"""The entry point of `torch.compile(..., backend="fxfuse")`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx

from fxfuse._compat.frames import skip_if_streams_switch
from fxfuse.backends.choice import backend_for
from fxfuse.collection import without_collection
from fxfuse.compiler import Compiler, devices_in
from fxfuse.frontend.capture.fallback import needs_eager
from fxfuse.frontend.capture.restore import restore_ops
from fxfuse.options import Options


@without_collection()
def backend(
    gm: fx.GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    chosen = Options.parse(options, mode)
    skip_if_streams_switch(gm)
    restore_ops(gm)
    if needs_eager(gm, inputs):
        return gm.forward
    return Compiler(backend_for(devices_in(gm, inputs), chosen), chosen).compile(gm, inputs)
