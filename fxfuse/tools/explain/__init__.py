"""`explain` and `why`: what the compiler would do with a function."""
