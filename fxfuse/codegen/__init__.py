"""Triton source for each launch, and one flat Python function for each program."""
