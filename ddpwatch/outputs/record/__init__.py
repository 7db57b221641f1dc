"""The record that rank 0 keeps of a job in `report_dir`. docs/summary.md describes its format."""
