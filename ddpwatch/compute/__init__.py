"""Runs computations twice on a device and compares the bits. See docs/compute.md."""
