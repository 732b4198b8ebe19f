"""Old import path."""

from fxfuse._compat.aten import is_fma
from fxfuse._compat.frames import ENDS_PARTS_WITH_FMA, Forms, retrace_with

__all__ = ["ENDS_PARTS_WITH_FMA", "Forms", "is_fma", "retrace_with"]
