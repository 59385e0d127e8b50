"""Finds where a rank is in its program, and for how long it has made no progress."""
