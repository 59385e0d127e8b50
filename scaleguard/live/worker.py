"""A thread for calls that may block for ever, such as those to a disk, a store or a server."""

import queue
import threading
import time
from collections.abc import Callable

# Enough for an idle worker to end, after another one has used up the time.
GRACE_S = 0.05


class Worker:
    """Runs jobs in order. Unlike an executor's, its thread cannot keep the process from ending."""

    def __init__(self, name: str, failed: Callable[[BaseException], None]) -> None:
        self._failed = failed
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], threading.Event] | None] = (
            queue.SimpleQueue()
        )
        self._submitted = self._done = 0
        self._began = 0.0
        self._thread = threading.Thread(target=self._work, name=f"scaleguard-{name}", daemon=True)
        self._thread.start()

    @property
    def backlog(self) -> int:
        """Jobs not yet done. Callers hold back while it is high, which bounds the queue."""
        return self._submitted - self._done

    @property
    def stuck_s(self) -> float:
        """For how long the current job has been running."""
        began = self._began
        return time.monotonic() - began if began else 0.0

    def submit(self, job: Callable[[], object]) -> threading.Event:
        """The event is set once `job` has returned or failed."""
        done = threading.Event()
        self._submitted += 1
        self._jobs.put((job, done))
        return done

    def close(self, deadline: float) -> bool:
        """Whether all jobs were done by `deadline`."""
        self._jobs.put(None)
        self._thread.join(max(left_until(deadline), GRACE_S))
        return not self._thread.is_alive()

    def _work(self) -> None:
        while item := self._jobs.get():
            self._began = time.monotonic()
            try:
                item[0]()
            except BaseException as error:  # a sink may call sys.exit()
                self._failed(error)
            self._began = 0.0
            self._done += 1
            item[1].set()
            del item  # or the last update would stay in memory until the next


def left_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.0)
