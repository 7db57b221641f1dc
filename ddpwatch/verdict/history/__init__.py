"""Compares the ranks' step histories, to tell in which step they parted, and why."""
