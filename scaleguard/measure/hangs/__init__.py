"""Tells where a rank stands, and for how long it has not moved."""
