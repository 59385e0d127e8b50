"""Describes what stays the same throughout a run."""
