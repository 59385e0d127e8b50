"""Records every collective, and the time for which the rank is blocked on it."""
