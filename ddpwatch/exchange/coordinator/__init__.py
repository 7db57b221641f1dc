"""Rank 0's side of the periodic checks."""
