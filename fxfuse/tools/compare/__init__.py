"""`compare`: timings of several backends, and their reports."""
