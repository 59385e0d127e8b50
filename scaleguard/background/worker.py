"""A thread that runs jobs in order, and waiting for them for a bounded time."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, ClassVar, TypeVar

from . import forks
from .threads import start_thread

T = TypeVar("T")

# An idle worker ends within this time. `close` waits at least this long, even past the deadline.
GRACE_S = 0.05

_WAKE, _STOP = object(), object()


class Worker:
    """A daemon thread that runs jobs in order. A job's exception goes to its future and to `failed`."""

    cpu_s: ClassVar[float] = 0.0  # the CPU time that the finished jobs of all workers have taken

    def __init__(
        self, name: str, failed: Callable[[BaseException], None] | None = None, holds_locks: bool = True
    ) -> None:
        """Without `holds_locks`, a fork does not wait for its jobs."""
        self._failed, self._holds_locks = failed, holds_locks
        # Unlike an Event, this queue holds no lock that an interrupt of the caller could leave locked.
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pending: set[Future[Any]] = set()
        self._repeated: Callable[[], float] | None = None
        self._ended = threading.Event()
        self._began = 0.0
        start_thread(name, self._work, self._ended.set)

    @property
    def backlog(self) -> int:
        """The number of jobs that are not done yet. Callers hold back while it is high."""
        return len(self._pending)

    @property
    def stuck_s(self) -> float:
        """For how long the current job has been running."""
        began = self._began
        return time.monotonic() - began if began else 0.0

    def submit(self, job: Callable[[], T]) -> "Future[T]":
        future: Future[T] = Future()
        self._pending.add(future)
        self._jobs.put((job, future))
        return future

    def repeat(self, job: Callable[[], float] | None) -> None:
        """Run `job` now, and again after each pause that it returns, until it raises or None replaces it."""
        self._repeated = job
        self.wake()

    def wake(self) -> None:
        """Cut the repeated job's pause short."""
        self._jobs.put(_WAKE)

    def stop(self) -> None:
        """Let the thread end after the jobs that it has been given."""
        self._repeated = None
        self._jobs.put(_STOP)

    def close(self, deadline: float) -> bool:
        """Stop the thread, and return whether all its jobs were done by `deadline`."""
        self.stop()
        return self._ended.wait(max(left_until(deadline), GRACE_S))

    def _work(self) -> None:
        pause_s: float | None = None
        while (item := self._next(pause_s)) is not _STOP:
            pause_s = self._run(item, pause_s)
            del item  # The job's data would otherwise stay in memory until the next job.
        self._failed = None

    def _next(self, pause_s: float | None) -> Any:
        try:
            return self._jobs.get(timeout=pause_s)
        except queue.Empty:
            return _WAKE

    def _run(self, item: Any, pause_s: float | None) -> float | None:
        """Run one job, and return how long to wait for the next before the repeated job is due."""
        job, future = (self._repeated, None) if item is _WAKE else item
        result = failure = None
        if self._holds_locks:
            forks.job_begins()
        self._began, cpu_before_s = time.monotonic(), time.thread_time()
        try:
            result = job and job()
        except BaseException as error:  # A user's sink may call sys.exit().
            failure = error
            if future is None:
                self._repeated = None
            if self._failed:
                with contextlib.suppress(Exception):  # A user's log handler may raise as well.
                    self._failed(error)
        self._began, spent_s = 0.0, time.thread_time() - cpu_before_s
        Worker.cpu_s += spent_s
        forks.job_ends()
        if future is None:
            return result
        self._pending.discard(future)
        future.set_exception(failure) if failure else future.set_result(result)
        return pause_s


def within(limit_s: float, call: Callable[[], T]) -> T:
    """The result of `call`. After `limit_s`, it is left running on its thread and TimeoutError is raised."""
    worker = Worker("call")
    future = worker.submit(call)
    worker.stop()
    if not done_within(future, limit_s):
        raise TimeoutError(f"no answer within {limit_s:g} s")
    return future.result()


def done_within(future: "Future[Any]", limit_s: float) -> bool:
    return future.done() or (limit_s > 0 and not wait([future], limit_s).not_done)


def left_until(deadline: float) -> float:
    return max(deadline - time.monotonic(), 0.0)
