"""Runs the stages inside a training job, on threads that the job never waits for."""
