"""Says each fault of ours once, as a warning, in place of raising it into the user's job."""

import logging
import threading

from ..records.wording import printable

LOG = logging.getLogger("scaleguard")


class Faults:
    def __init__(self, rank: int = 0) -> None:
        self._where = f" on rank {rank}" if rank else ""
        self._said: set[str] = set()
        self._lock = threading.Lock()

    def warn(self, what: str, error: BaseException | None = None, once_per: str | None = None) -> None:
        """`what` completes "ScaleGuard ...". Faults with the same `once_per` count as one."""
        with self._lock:
            if (once_per or what) in self._said:
                return
            self._said.add(once_per or what)
        # torch's errors carry a C++ stack below their first line.
        cause = f": {type(error).__name__}: {str(error).partition(chr(10))[0]}" if error else ""
        LOG.warning("%s", printable(f"ScaleGuard{self._where} {what}{cause}. Training is not affected."))
        LOG.debug("The fault's traceback:", exc_info=error)
