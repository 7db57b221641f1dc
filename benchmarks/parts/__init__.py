"""Larger parts of single benchmarks. Nothing here is run by itself."""
