"""Tells a webhook what happens to the job."""
