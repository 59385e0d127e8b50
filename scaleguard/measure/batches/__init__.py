"""Counts the samples and tokens in a batch."""
