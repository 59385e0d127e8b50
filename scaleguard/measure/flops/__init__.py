"""Counts a step's floating-point operations from the shapes in its autograd graph."""
