"""The order of a graph's steps, and where each buffer lives."""
