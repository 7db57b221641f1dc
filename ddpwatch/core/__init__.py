"""Plain data and helpers that every other folder uses. Nothing here imports torch."""
