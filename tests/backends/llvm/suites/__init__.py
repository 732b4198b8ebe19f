"""Other suites once more, with machine code in place of the interpreter."""
