"""Records a little about every step. docs/reports.md says what, and why."""
