"""What one program of a tiled kernel does, and in what order. A back end only has to print it."""
