"""Takes verdicts to the log, the report files and the metrics."""
