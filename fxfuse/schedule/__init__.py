"""Groups loops into kernels and kernels into launches, by bytes and launches, and chooses tiles."""
