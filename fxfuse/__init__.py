"""A torch.compile backend that fuses memory-bound ops into generated kernels.

Public names are imported on first use, so that compiling never loads the reporting libraries.
"""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

_HOMES = {
    "fxfuse.tools.compare.compare": ["compare"],
    "fxfuse.tools.sweep": ["sweep"],
    "fxfuse.tools.explain.explain": ["explain"],
    "fxfuse.tools.explain.why": ["why"],
    "fxfuse.tools.check_rule.check": ["check_rule"],
    "fxfuse.frontend.rewrite.definitions": ["Pass", "rule"],
    "fxfuse.frontend.rewrite.guards": ["Bool", "Const", "Dim", "Float", "Half", "Int", "require"],
    "fxfuse.lower.barrier": ["barrier"],
    "fxfuse.ir.chains": ["analyze_sequence", "should_fuse"],
}
_HOME_OF = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted([*_HOME_OF, "modes"])


def __getattr__(name: str) -> Any:
    if name == "modes":
        return import_module("fxfuse.modes")
    if name not in _HOME_OF:
        raise AttributeError(f"module 'fxfuse' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_HOME_OF[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
