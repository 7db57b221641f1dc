"""Lets `ddpwatch run` learn of each new monitor without importing torch."""

from collections.abc import Callable

on_attach: list[Callable[[bool], None]] = []
"""Each is called before a monitor is made, with whether `ddpwatch run` itself is making it."""
