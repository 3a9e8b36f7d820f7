"""Benchmarks. Speed is a ratio to another library (the peer), which is timed in the same run."""
