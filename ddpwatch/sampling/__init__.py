"""Turns steps into snapshots, and snapshots into the plain records that ranks exchange."""
