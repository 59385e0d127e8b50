"""Logs a run to TensorBoard."""

import importlib.util
import os
import time
from typing import TYPE_CHECKING

from scaleguard import ScaleGuardError, Sink, Update
from scaleguard.paths import as_url, local_path

if TYPE_CHECKING:
    from .log import RunLog


class TensorBoardSink(Sink):
    """Writes scalars, findings and what the `scaleguard` tab needs, as a TensorBoard run of its own.

    That run goes inside `log_dir`, which is usually the trainer's log folder. Without `log_dir` it goes
    inside the ScaleGuard run folder.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        if log_dir is not None and not isinstance(log_dir, str | os.PathLike):
            raise ScaleGuardError(f"log_dir must be a path, not {log_dir!r}")
        if importlib.util.find_spec("tensorboard") is None:
            raise ScaleGuardError("logging to TensorBoard needs its package: pip install tensorboard")
        self.log_dir = None if log_dir is None else as_url(log_dir) or str(local_path(log_dir))
        self._log: RunLog | None = None

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the open log, since a trainer may be pickled or copied in mid-run with its sinks."""
        return self.__dict__ | {"_log": None}

    def write(self, update: Update) -> None:
        if self._log is None or self._log.is_deleted:
            # TensorBoard's protocol buffers take a while to import, so that waits for the sink's thread.
            from .log import RunLog

            if self.log_dir is None and update.report.run_dir is None:
                return  # The run folder is unwritable, and the user has been warned of that.
            self._log = RunLog(self.log_dir, update)
        self._log.write(update, time.monotonic())

    def close(self) -> None:
        log, self._log = self._log, None
        if log:
            log.close()
