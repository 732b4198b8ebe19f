"""What users read: plans from `explain`, and timings from `compare`."""
