"""Answers, plots and pages, all from stored results. Nothing here times anything."""
