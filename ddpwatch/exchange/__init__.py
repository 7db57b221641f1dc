"""Carries each rank's records to rank 0, and the verdict back. See docs/exchange.md.

Periodic checks go over the job's store in the background, because a rank may skip a step or
finish early. `thread` runs `worker` and, on rank 0, `coordinator_driver`.
"""
