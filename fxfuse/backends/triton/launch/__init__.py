"""Loads kernels onto a GPU, and launches them."""
