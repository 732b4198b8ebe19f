"""How to compute an operation on named axes. The einsum rule and `fxfuse.modes` share it."""
