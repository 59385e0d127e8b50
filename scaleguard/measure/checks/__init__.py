"""Looks for signs that the job trains wrongly."""
