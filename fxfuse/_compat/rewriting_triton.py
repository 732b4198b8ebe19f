"""Old import path."""

from fxfuse._compat.rewriting import triton_launches

__all__ = ["triton_launches"]
