"""Notices SIGTERM during a run. Where that would have killed the process, it still does, a moment later.

Python runs a handler only once the main thread is back from native code, which a rank that waits in a
collective never is. So a thread of our own hears of the signal through Python's wake-up descriptor.
"""

import contextlib
import ctypes
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ..background import Worker, left_until

T = TypeVar("T")
# The last report gets this long before the signal has its effect.
GRACE_S = 2.0


class Sigterm:
    def __init__(self, last_words: Callable[[float], None]) -> None:
        """`last_words` ends the run within the seconds that it is given. It runs on a thread of its own."""
        self.came_at: float | None = None
        self._last_words = last_words
        self._handler = self._handle
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._worker: Worker | None = None
        self._process = os.getpid()

    def install(self) -> None:
        """Does nothing where the program uses the wake-up descriptor itself, as asyncio does."""
        if sys.platform != "linux" or threading.current_thread() is not threading.main_thread():
            return
        self._sockets = receiving, sending = socket.socketpair()
        sending.setblocking(False)
        if (other := signal.set_wakeup_fd(sending.fileno(), warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(other)
            return
        self._worker = Worker("sigterm", holds_locks=False)
        self._worker.submit(lambda: self._listen(receiving))
        self._worker.stop()
        if _would_kill():
            signal.signal(signal.SIGTERM, self._handler)
            _only_once()

    def remove(self) -> None:
        """Only the main thread can. Otherwise the handler stays, and passes the signal on."""
        if self._sockets is None or threading.current_thread() is not threading.main_thread():
            return
        if self._worker:
            if signal.getsignal(signal.SIGTERM) is self._handler:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if (current := signal.set_wakeup_fd(-1)) != self._sockets[1].fileno():
                signal.set_wakeup_fd(current)
        if self._worker and self._process == os.getpid():
            self._sockets[1].shutdown(socket.SHUT_WR)
            self._worker.close(time.monotonic() + 1)
        sockets, self._sockets, self._worker = self._sockets, None, None
        for one in sockets:
            one.close()

    def held_during(self, fork: Callable[..., T]) -> Callable[..., T]:
        """Wraps `os.fork`, so that a child which is terminated at once has given up the handler by then."""

        def fork_with_signals_held() -> T:
            before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
            try:
                return fork()
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)

        return fork_with_signals_held

    def _listen(self, receiving: socket.socket) -> None:
        while numbers := receiving.recv(256):
            if signal.SIGTERM in numbers:
                self.came_at = time.monotonic()
                if signal.getsignal(signal.SIGTERM) is self._handler:
                    try:
                        # `signal.signal` works only on the main thread.
                        ctypes.CDLL(None).signal(int(signal.SIGTERM), None)
                        self._last_words(GRACE_S)
                    finally:
                        os.kill(self._process, signal.SIGTERM)

    def _handle(self, *_: object) -> None:
        """Keeps the program from going on. A later handler that calls the earlier one gets nothing from
        it."""
        if signal.getsignal(signal.SIGTERM) is self._handler:
            try:
                if self._sockets and self._process == os.getpid():
                    with contextlib.suppress(OSError):  # The program may have taken the descriptor over.
                        self._sockets[1].send(bytes([signal.SIGTERM]))
                    deadline = time.monotonic() + GRACE_S + 0.5
                    while left_s := left_until(deadline):
                        # torch's handler of SIGCHLD raises here when the loader's workers die too.
                        with contextlib.suppress(Exception):
                            time.sleep(left_s)
            finally:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)


def _only_once() -> None:
    """Have the kernel drop the handler as it runs, so that a second SIGTERM kills even without the GIL."""
    libc = ctypes.CDLL(None)
    if hasattr(libc, "sysv_signal"):
        libc.signal.restype = ctypes.c_void_p
        libc.sysv_signal(int(signal.SIGTERM), ctypes.c_void_p(libc.signal(int(signal.SIGTERM), None)))


def _would_kill() -> bool:
    """A container's first process ignores the signal, and a native library may catch it unknown to Python."""
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL or os.getpid() == 1:
        return False
    caught = Path("/proc/self/status").read_bytes().partition(b"SigCgt:")[2].split()[:1]
    return bool(caught) and not int(caught[0], 16) >> (signal.SIGTERM - 1) & 1
