"""Old import path."""

from fxfuse._compat.cuda import borrowed, capture, copy_all
from fxfuse._compat.storage import Watch

__all__ = ["Watch", "borrowed", "capture", "copy_all"]
