"""Counts how often a loader's workers are ahead of training."""

from collections.abc import Callable
from typing import Any

from ...jobs_errors import reraise_if_the_jobs
from ..core.instrument import Instrument, Rank
from ..core.passive import attribute


class Prefetching(Instrument):
    """Reads the loader's queues, on the training thread only.

    Another thread might drop the last reference to the iterator, and would then have to shut its workers
    down.
    """

    def __init__(self, rank: Rank, iterator: Callable[[], Any] | None) -> None:
        super().__init__(rank)
        self._iterator = iterator
        self._looks = self._ahead = 0

    def counters(self) -> dict[str, Any]:
        return {"workers_ahead": round(self._ahead / self._looks, 2) if self._looks else None}

    def close(self) -> None:
        self._iterator = None

    def step_begins(self, batch: Any) -> None:
        if self._iterator is None:
            return
        try:
            iterator = self._iterator()
            asked = attribute(iterator, "_tasks_outstanding")
            if type(asked) is not int or asked < 2:  # It is of another kind, or the epoch is ending.
                return
            pinned = iterator._data_queue is not iterator._worker_result_queue
            ready = iterator._worker_result_queue.qsize() + (iterator._data_queue.qsize() if pinned else 0)
        except Exception as error:  # Some systems cannot count the items in a queue.
            reraise_if_the_jobs(error)
            self._iterator = None
            return
        self._looks += 1
        # One batch has only just been asked for, and the pinning thread may hold another.
        self._ahead += ready >= max(asked - 1 - pinned, 1)
