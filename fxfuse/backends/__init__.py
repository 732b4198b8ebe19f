"""What is particular to a kind of device: costs, tiles, code, and how to build and launch it."""
