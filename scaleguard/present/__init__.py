"""Stage 5: turn a report into text, series and figures."""
