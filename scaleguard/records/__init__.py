"""The typed records that every stage shares. Imports nothing else of ScaleGuard, and no torch."""
