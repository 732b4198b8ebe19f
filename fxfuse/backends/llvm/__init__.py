"""The CPU back end: tiles, loops of vectors, LLVM text, and machine code through llvmlite."""
