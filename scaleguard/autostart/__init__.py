"""Switches ScaleGuard on in the processes of a command that knows nothing of it."""
