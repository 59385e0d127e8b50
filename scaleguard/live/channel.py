"""A rank's connection to the store. A worker makes the calls, so a store that hangs blocks nobody."""

import time
from collections.abc import Callable
from typing import Any

from ..background import Worker, done_within
from ..background.retry import Retry
from ..exchange.stores import Store, check_reachable, connect
from .faults import Faults

# A store that is merely busy answers sooner than this.
UNANSWERED_S = 30.0
# After this many failures in a row the store counts as lost, until it answers again.
LOST_AFTER_FAILURES = 3


class Channel:
    def __init__(self, chosen: Any, rank: int, faults: Faults) -> None:
        self.may_close = False  # whether losing the store is to be expected, and so no fault
        self.retry = Retry()
        self.recovered_at = 0.0
        self._chosen, self._rank, self._faults = chosen, rank, faults
        self._store: Store | None = None
        self._worker = Worker("exchange")

    @property
    def lost(self) -> bool:
        return self.retry.failures >= LOST_AFTER_FAILURES

    @property
    def stuck_s(self) -> float:
        return self._worker.stuck_s

    def call(self, job: Callable[[Store], object], wait_s: float) -> bool:
        """Run `job`, unless the last one is still running or has just failed.

        Returns whether it succeeded within `wait_s`.
        """
        if self._worker.stuck_s > UNANSWERED_S:
            self._faults.warn(
                f"has had no answer from the job's store for {UNANSWERED_S:.0f} s", None, "store"
            )
        if self._worker.backlog or not self.retry.due:
            return False
        return (
            done_within(self._worker.submit(lambda: self._attempt(job)), wait_s) and not self.retry.failures
        )

    def last_chance(self) -> None:
        """Give a store that was lost one more try, at once."""
        self.retry.failures = min(self.retry.failures, LOST_AFTER_FAILURES - 1)
        self.retry.hurry()

    def close(self, deadline: float, last_job: Callable[[Store], object] | None = None) -> None:
        if last_job:
            self._worker.submit(lambda: None if self.lost else self._attempt(last_job))
        # A reference to the store would keep its port bound, which the next process group may need.
        self._worker.submit(self._forget)
        if not self._worker.close(deadline):
            self._faults.warn("had no answer from the job's store at the end of the run", once_per="store")

    def _attempt(self, job: Callable[[Store], object]) -> None:
        try:
            if self._store is None:
                if self.retry.failures:
                    check_reachable(self._chosen, self._rank)
                self._store = connect(self._chosen, self._rank)
            job(self._store)
        except Exception as error:
            self._store = None
            self.retry.failed()
            if not self.may_close:
                self._faults.warn(
                    "lost the job's store, and keeps the records while it tries again", error, "store"
                )
        else:
            if self.retry.failures:
                self._faults.recovered(f"has the job's store back after {self.retry.failing_s:.0f} s")
                self.retry, self.recovered_at = Retry(), time.monotonic()

    def _forget(self) -> None:
        self._store = self._chosen = None
