"""Answers "should I add machines?": comparing runs, their history, and forecasts."""
