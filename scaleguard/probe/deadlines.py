"""Bounds the calls into torch that outlast their own timeouts, and tidies torch's errors."""

import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def within(limit_s: float, call: Callable[[], T]) -> T:
    """The result of `call`. If that is late, it is left behind on its thread, and RuntimeError is raised.

    A store's client waits for ever for a server that froze or lost power.
    """
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)

    # Not an executor's thread, which the interpreter would wait for at exit.
    thread = threading.Thread(target=attempt, name="scaleguard-probe", daemon=True)
    thread.start()
    thread.join(limit_s)
    if not outcome.done():
        raise RuntimeError(f"no answer within {limit_s:g} s")
    return outcome.result()


def first_line(error: Exception) -> str:
    """The error without its C++ source lines, its stack and gloo's general advice."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return re.sub(r"\[[^\]]*\.(cc|cpp|h):\d+\] | This is typically caused.*", "", line)
