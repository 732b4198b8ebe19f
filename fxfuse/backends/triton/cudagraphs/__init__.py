"""The `cudagraphs` option."""
