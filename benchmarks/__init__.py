"""Workloads, models and the commands that plan and time them: see docs/performance.md."""
