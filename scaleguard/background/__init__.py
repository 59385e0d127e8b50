"""Runs work beside the user's program, on threads that do not change how that program behaves."""

from .threads import current_frames
from .worker import Worker, done_within, left_until, within

__all__ = ["Worker", "current_frames", "done_within", "left_until", "within"]
