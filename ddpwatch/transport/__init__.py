"""Moves bytes between ranks, over the job's store or by collectives."""
