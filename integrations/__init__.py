"""Adapters for trainers and trackers. Each module imports only its own library."""
