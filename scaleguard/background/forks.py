"""Has a fork wait until our threads are between jobs, so that the child inherits no lock that they hold."""

import contextlib
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from .threads import current_frames

T = TypeVar("T")

# A fork waits for a job until that is this old. An older one is taken to be blocked, unless it is importing.
WAIT_S, WAIT_FOR_IMPORT_S = 1.0, 10.0
POLL_S = 0.0005

_forking: set[int] = set()  # the threads that are about to fork
_jobs: dict[int, float] = {}  # by thread: when its current job began


def job_begins() -> None:
    """Registers a job on this thread, after waiting for any fork that another thread has begun."""
    while True:
        _jobs[threading.get_ident()] = time.monotonic()
        if not _forking:
            return
        job_ends()
        time.sleep(POLL_S)


def job_ends() -> None:
    _jobs.pop(threading.get_ident(), None)


@contextlib.contextmanager
def not_awaited() -> Iterator[None]:
    """Lets a fork go ahead during a part of a job that only waits for the network."""
    began = _jobs.pop(threading.get_ident(), None)
    try:
        yield
    finally:
        if began is not None:
            job_begins()


def after_the_jobs(fork: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Runs a function that forks. Python drops a Ctrl-C in a fork handler, so this waits first."""
    try:
        _hold_jobs()
        return fork(*args, **kwargs)
    finally:
        _forking.clear()


def _hold_jobs() -> None:
    own, began = threading.get_ident(), time.monotonic()
    _forking.add(own)
    while any(thread != own and _is_awaited(thread, since) for thread, since in _jobs.copy().items()):
        if time.monotonic() - began < WAIT_S:  # One job may need another, so new ones may begin at first.
            _forking.discard(own)
        time.sleep(POLL_S)
        _forking.add(own)


def _is_awaited(thread: int, since: float) -> bool:
    age_s = time.monotonic() - since
    return age_s < WAIT_S or (age_s < WAIT_FOR_IMPORT_S and _is_importing(thread))


def _is_importing(thread: int) -> bool:
    top = current_frames().get(thread)
    frames = traceback.walk_stack(top) if top else ()
    return any(frame.f_code.co_name == "_find_and_load" for frame, _ in frames)


if hasattr(os, "register_at_fork"):
    # These run no Python code after the fork, so an interrupt cannot leave the jobs blocked.
    os.register_at_fork(before=_hold_jobs, after_in_parent=_forking.clear, after_in_child=_forking.clear)
    os.register_at_fork(after_in_child=_jobs.clear)
