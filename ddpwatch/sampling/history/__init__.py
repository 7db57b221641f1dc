"""Records a little about every step. docs/history.md says what, and why."""
