"""Benchmarks: workloads, fair baselines, timing and reports."""
