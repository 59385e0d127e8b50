"""Runs the user's real command as a trial, and leaves their files and processes as they were."""
