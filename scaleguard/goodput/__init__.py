"""Joins the runs that are attempts of one job, and says what became of that job's wall time."""
