"""Ends a plain loop's run when its process or its pool task ends, since the loop has no event for its end."""

import atexit
import multiprocessing.connection
import multiprocessing.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from scaleguard.live.session import EXIT_PRIORITY
from scaleguard.measure.loop import Function, Loop
from scaleguard.records.report import Report
from scaleguard.storage.exit_status import record_exit_status

End = Callable[[bool], Report | None]  # It is told whether the loop is known to have failed.


def end_with_the_process(loop: Loop, end: End) -> None:
    """Ends the run at exit.

    These handlers run before the session's own, which would mark the run as failed.
    """

    def at_exit() -> None:
        if (report := end(False)) and report.run_dir:
            record_exit_status(Path(report.run_dir))

    atexit.register(at_exit)
    finalizer = multiprocessing.util.Finalize(None, end, (False,), exitpriority=EXIT_PRIORITY + 1)
    loop.on_stop(lambda: atexit.unregister(at_exit))
    loop.on_stop(finalizer.cancel)


def end_with_the_task(loop: Loop, end: End) -> None:
    """Ends the run before a pool worker sends its result, since the pool may kill the worker after that."""
    if multiprocessing.parent_process() is None or "multiprocessing.pool" not in sys.modules:
        return
    worker = sys.modules["multiprocessing.pool"].worker.__code__

    def send_bytes(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        frames = traceback.walk_stack(sys._getframe())
        # The worker has a result only once its task has returned or raised.
        results = (frame.f_locals.get("result") for frame, _ in frames if frame.f_code is worker)
        if result := next(results, None):
            end(not result[0])
        return original(*args, **kwargs)

    loop.wrap(multiprocessing.connection.Connection, "send_bytes", send_bytes)
