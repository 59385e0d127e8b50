"""ClearML: a sink that logs to a task."""

from .sink import ClearMLSink

__all__ = ["ClearMLSink"]
