"""Which loops share a kernel."""
