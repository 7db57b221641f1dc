"""Compares the ranks' records and names the cause. It does no I/O and imports no torch."""
