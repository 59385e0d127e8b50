"""Trains other people's libraries under `scaleguard run`, as they are and with planted faults."""
