"""Triton source for each launch."""
