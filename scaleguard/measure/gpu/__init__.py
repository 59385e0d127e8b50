"""Reads a GPU's clock and its allocator."""
