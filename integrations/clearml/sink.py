"""Logs a run to a ClearML task."""

import atexit
import importlib.util
import sys
import time
from typing import TYPE_CHECKING, Any

from scaleguard import ScaleGuardError, Sink, Update

from .offline import apply_notes

if TYPE_CHECKING:
    from .log import TaskLog

# The parent of spawned ranks may never make a sink, so the handler is registered at import.
atexit.register(apply_notes)


class ClearMLSink(Sink):
    """Reports scalars, figures, tables, single values, tags and artifacts to `task`, and never closes it.

    Without `task`, it is the current one when the run starts.
    """

    def __init__(self, task: Any = None) -> None:
        if importlib.util.find_spec("clearml") is None:
            raise ScaleGuardError("logging to ClearML needs its package: pip install clearml")
        if task is not None and not hasattr(task, "get_logger"):
            raise ScaleGuardError(f"task must be a clearml.Task, not {task!r}")
        self.task = task
        self._log: TaskLog | None = None

    def __getstate__(self) -> dict[str, object]:
        """Leaves the log out, since a trainer may be pickled or copied in mid-run with its sinks."""
        return self.__dict__ | {"_log": None}

    def write(self, update: Update) -> None:
        if self._log is None:
            from .log import TaskLog

            self._log = TaskLog(self.task or _current_task())
        self._log.write(update, time.monotonic())

    def _closed_by(self) -> tuple[Any, tuple[str, ...]]:
        """The tracker, and the names of its methods that close it."""
        kind = getattr(sys.modules.get("clearml"), "Task", None)
        return self.task or (kind and kind.current_task()), ("close", "mark_completed")

    def close(self) -> None:
        log, self._log = self._log, None
        if log:
            log.close()


def _current_task() -> Any:
    from clearml import Task

    if (task := Task.current_task()) is None:
        raise ScaleGuardError(
            "there is no ClearML task: call Task.init before training, or pass ClearMLSink(task)"
        )
    return task
