"""Logs each of ScaleGuard's own errors once as a warning, instead of raising it into the user's job."""

import logging
import threading

from ..jobs_errors import reraise_if_the_jobs
from ..records.wording import printable

LOG = logging.getLogger("scaleguard")


class Faults:
    def __init__(self, rank: int = 0) -> None:
        self._where = f" on rank {rank}" if rank else ""
        self._said: dict[str, object] = {}

    def warn(self, what: str, error: BaseException | None = None, once_per: str | None = None) -> None:
        """`what` completes "ScaleGuard ...". Faults with the same `once_per` count as one.

        An `error` that the job's own signal handler raised is no fault of ours, and is raised again.
        """
        if error and threading.current_thread() is threading.main_thread():
            reraise_if_the_jobs(error)
        if self._said.setdefault(once_per or what, first := object()) is not first:
            return
        # torch's errors carry a C++ stack below their first line.
        cause = f": {type(error).__name__}: {str(error).partition(chr(10))[0]}" if error else ""
        LOG.warning("%s", printable(f"ScaleGuard{self._where} {what}{cause}. Training is not affected."))
        LOG.debug("The fault's traceback:", exc_info=error)

    def recovered(self, what: str) -> None:
        LOG.info("%s", printable(f"ScaleGuard{self._where} {what}."))
