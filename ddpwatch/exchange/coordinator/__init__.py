"""Rank 0's logic for periodic checks: messages and the time go in, commands come out.

Nothing here does I/O, reads a clock or imports torch. A check passes through `membership`,
`matcher` (with `alignment`), `details` and `aggregator`, in that order.
"""
