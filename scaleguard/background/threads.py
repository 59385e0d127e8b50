"""Threads that take no signal, that `threading` does not list, and that cannot break the process's exit."""

import _signal  # type: ignore[import-not-found]
import _thread
import contextlib
import ctypes
import gc
import operator
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

# A crash raises these on the thread that caused it. Blocking them would skip the program's crash handlers.
_CRASHES = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGSEGV")
_BLOCKED = signal.valid_signals() - {getattr(signal, name, None) for name in _CRASHES}


class UnlistedThread(threading.Thread):
    """What `threading.current_thread` gives on one of our threads, as to a log handler or a sink."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self._ident, self._native_id = threading.get_ident(), threading.get_native_id()

    def is_alive(self) -> bool:
        return running.get(self._ident) is self


running: dict[int, UnlistedThread] = {}  # by thread id


class _DummyThread(threading._DummyThread):
    """Keeps our threads unlisted. `current_thread` would otherwise list an unknown thread for good."""

    def __new__(cls) -> Any:
        return running.get(threading.get_ident()) or super().__new__(cls)


vars(threading)["_DummyThread"] = _DummyThread
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=running.clear)


def start_thread(name: str, work: Callable[[], object], ended: Callable[[], object] = lambda: None) -> int:
    """Run `work` and then `ended` on a new thread, and return its id.

    A program may join or count all threads, so this one is not started through `threading`.
    """

    def run() -> None:
        running[threading.get_ident()] = UnlistedThread(f"scaleguard-{name}")
        try:
            with _halting_at_exit():
                work()
        finally:
            running.pop(threading.get_ident(), None)
            ended()

    if sys.platform == "win32":
        return _thread.start_new_thread(run, ())
    # The kernel hands a signal that the program blocks to any thread that does not. A new thread inherits the
    # mask. `signal.pthread_sigmask` is Python code, in which a Ctrl-C could keep the mask from being
    # restored.
    before = _signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        _signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED)
        return _thread.start_new_thread(run, ())
    finally:
        _signal.pthread_sigmask(signal.SIG_SETMASK, before)


def current_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread.

    Up to 3.11.8, Python 3.11 can deadlock if a garbage collection begins inside `sys._current_frames`. One
    call of `map` pauses the collector around it, and gives no other thread a turn in between.
    """
    if (3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled():
        calls: Any = gc.disable, sys._current_frames, gc.enable
        return list(map(operator.methodcaller("__call__"), calls))[1]  # type: ignore[no-any-return]
    return sys._current_frames()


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
