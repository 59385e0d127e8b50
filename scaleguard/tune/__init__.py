"""Tries changes to a job's settings in trial runs, proves their gain, and applies those that were saved."""
