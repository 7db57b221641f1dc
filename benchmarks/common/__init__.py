"""What several benchmarks import. Nothing here is run by itself."""
