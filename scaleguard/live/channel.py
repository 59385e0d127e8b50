"""A rank's connection to the store, used from a worker so that a store that stops answering blocks nobody."""

from collections.abc import Callable
from typing import Any

from ..exchange.stores import Store, connect
from .faults import Faults
from .worker import Worker

# A store that is merely busy answers sooner than this.
UNANSWERED_S = 30.0


class Channel:
    def __init__(self, chosen: Any, rank: int, faults: Faults) -> None:
        self.lost = False
        self.may_close = False  # whether losing the store is to be expected, and so no fault
        self._chosen, self._rank, self._faults = chosen, rank, faults
        self._store: Store | None = None
        self._worker = Worker("exchange", self._lose)

    @property
    def stuck_s(self) -> float:
        return self._worker.stuck_s

    def call(self, job: Callable[[Store], object], wait_s: float) -> bool:
        """Run `job`, unless the last one is still running. Returns whether it was done within `wait_s`."""
        if self.lost:
            return False
        if self._worker.backlog:
            if self._worker.stuck_s > UNANSWERED_S:
                self._faults.warn(
                    f"has had no answer from the job's store for {UNANSWERED_S:.0f} s", once_per="store"
                )
            return False
        return self._worker.submit(lambda: job(self._connected())).wait(wait_s) and not self.lost

    def close(self, deadline: float, last_job: Callable[[Store], object] | None = None) -> None:
        if last_job:
            self._worker.submit(lambda: self.lost or last_job(self._connected()))
        if self._worker.close(deadline):
            self._store = self._chosen = None  # holding the store would keep its port from the next group
        else:
            self._faults.warn("had no answer from the job's store at the end of the run", once_per="store")

    def _connected(self) -> Store:
        if self._store is None:
            self._store = connect(self._chosen, self._rank)
        return self._store

    def _lose(self, error: BaseException) -> None:
        # For good: torch prints a C++ stack for every call that fails.
        self.lost = True
        if not self.may_close:
            self._faults.warn(
                "lost the job's store, and with it the records of the other ranks", error, "store"
            )
