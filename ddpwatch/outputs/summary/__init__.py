"""Sums up the records and reports in a folder, as text and as a page. It needs no torch."""
