"""Rules that claim a part of the steps' time, and say what it is. `diagnose.model` prices it."""
