"""LLVM text for a launch."""
