"""Runs work beside the caller, on threads that cannot keep the process from ending or break it as it ends."""

import contextlib
import ctypes
import gc
import operator
import queue
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from types import FrameType
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")

# An idle worker ends within this time, which it gets even when another one has used up the deadline.
GRACE_S = 0.05
# A fork waits for a job until that is this old. An older one is taken to be blocked, unless it is importing.
FORK_WAIT_S, FORK_WAIT_FOR_IMPORT_S = 1.0, 10.0

_WAKE, _STOP = object(), object()
_workers: list["Worker"] = []


class Worker:
    """A daemon thread that runs jobs in order. A job's exception goes to its future and to `failed`."""

    cpu_s: ClassVar[float] = 0.0  # that the finished jobs of all workers have taken

    def __init__(
        self, name: str, failed: Callable[[BaseException], None] | None = None, holds_locks: bool = True
    ) -> None:
        """Without `holds_locks`, a fork does not wait for its jobs."""
        self._failed, self._holds_locks = failed, holds_locks
        # Unlike an Event, this queue holds no lock that an interrupt of the caller could leave locked.
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._pending: set[Future[Any]] = set()
        self._repeated: Callable[[], float] | None = None
        self._busy, self._ended = threading.Lock(), threading.Event()
        self._began = 0.0
        thread = threading.Thread(target=self._work, name=f"scaleguard-{name}", daemon=True)
        # A thread that is left to the garbage collector runs Python code there, which would drop a Ctrl-C.
        self._thread = weakref.ref(thread)
        thread.start()
        self._ident = thread.ident or 0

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
        if not self._ended.wait(max(left_until(deadline), GRACE_S)):
            return False
        if thread := self._thread():
            thread.join(1.0)
        return True

    def _work(self) -> None:
        _workers.append(self)
        try:
            with _halting_at_exit():
                pause_s: float | None = None
                while (item := self._next(pause_s)) is not _STOP:
                    pause_s = self._run(item, pause_s)
                    del item  # The job's data would otherwise stay in memory until the next job.
        finally:
            self._failed = None
            _workers.remove(self)
            self._ended.set()

    def _next(self, pause_s: float | None) -> Any:
        try:
            return self._jobs.get(timeout=pause_s)
        except queue.Empty:
            return _WAKE

    def _run(self, item: Any, pause_s: float | None) -> float | None:
        """Run one job, and return how long to wait for the next before the repeated job is due."""
        job, future = (self._repeated, None) if item is _WAKE else item
        result = failure = None
        with self._busy:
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
        if future is None:
            return result
        self._pending.discard(future)
        future.set_exception(failure) if failure else future.set_result(result)
        return pause_s

    def _pause(self) -> bool:
        """Wait for the current job and hold back the next one. Returns False if the job takes too long."""
        while not self._busy.acquire(timeout=0.01):
            if self.stuck_s > (FORK_WAIT_FOR_IMPORT_S if self._is_importing() else FORK_WAIT_S):
                return False
            thread = self._thread()
            if not (thread and thread.is_alive()):  # It stayed behind in the parent of this process.
                return False
        return True

    def _is_importing(self) -> bool:
        top = current_frames().get(self._ident)
        frames = traceback.walk_stack(top) if top else ()
        return any(frame.f_code.co_name == "_find_and_load" for frame, _ in frames)


def current_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread.

    Up to 3.11.8, Python 3.11 can deadlock if a garbage collection begins inside `sys._current_frames`. One
    call of `map` pauses the collector around it, and gives no other thread a turn in between.
    """
    if (3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled():
        calls: Any = gc.disable, sys._current_frames, gc.enable
        return list(map(operator.methodcaller("__call__"), calls))[1]  # type: ignore[no-any-return]
    return sys._current_frames()


def within(limit_s: float, call: Callable[[], T]) -> T:
    """The result of `call`. If that is late, it is left behind on its thread and TimeoutError is raised."""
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


def between_jobs(fork: Callable[..., T]) -> Callable[..., T]:
    """Wraps `os.fork` so that the child inherits no lock that one of our threads holds.

    A handler from `os.register_at_fork` would not do, because Python drops a Ctrl-C that lands in one.
    """

    def fork_between_jobs(*args: Any, **kwargs: Any) -> T:
        with contextlib.ExitStack() as paused:
            for worker in _workers[:]:
                if worker._holds_locks and worker._ident != threading.get_ident() and worker._pause():
                    paused.callback(worker._busy.release)
            return fork(*args, **kwargs)

    return fork_between_jobs


@contextlib.contextmanager
def _halting_at_exit() -> Iterator[None]:
    """Make this thread stand still if it wakes up while the interpreter is ending.

    Before 3.14, Python ends such a thread with `pthread_exit`. That unwinds its C++ frames, and aborts the
    process if the thread is inside torch. glibc first runs the cleanup handler that is registered here, and
    `pause` never returns.
    """
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "_pthread_cleanup_push"):
        yield
        return
    record = (ctypes.c_void_p * 8)()
    libc._pthread_cleanup_push(record, libc.pause, None)
    try:
        yield
    finally:
        libc._pthread_cleanup_pop(record, 0)
